/* Images on the device. A pixel is one 32-bit word; a gray pixel has the same level in all three channels. */
#pragma once

INLINE int get_level(u32 pixel, int channel) { return pixel >> 8 * channel & 255; }

INLINE u32 pack_pixel(int r, int g, int b) { return r | g << 8 | b << 16; }

template <class LevelFn> INLINE u32 map_channels(LevelFn get_channel_level) {
    return pack_pixel(get_channel_level(0), get_channel_level(1), get_channel_level(2));
}

INLINE int get_pixel_luma(u32 pixel) {
    return compute_luma(get_level(pixel, 0), get_level(pixel, 1), get_level(pixel, 2));
}

/* Crops, flips and 90-degree rotations change only these fields, and copy no pixels. */
struct StridedImage {
    const u32 *origin;
    int height, width, row_stride, column_stride; /* strides are in pixels */

    INLINE_METHOD u32 get_pixel(int y, int x) const { return origin[y * row_stride + x * column_stride]; }

    INLINE_METHOD u32 get_clamped_pixel(int y, int x) const {
        return get_pixel(clamp(y, 0, height - 1), clamp(x, 0, width - 1));
    }

    INLINE_METHOD bool contains(int y, int x) const { return 0 <= y && y < height && 0 <= x && x < width; }
};

/* The double-buffered image of one TensorPlan. Each operation reads `image` and writes `back_buffer`. */
struct Canvas {
    StridedImage image;
    u32 *back_buffer, *front_buffer;
    int *spare; /* workspace of 9 integers per line of the longest side */
};

/* Ends the phase that filled `back_buffer`, and makes that buffer the current image. */
INLINE void swap_buffers(Canvas &canvas, int height, int width) {
    BARRIER;
    u32 *filled = canvas.back_buffer;
    canvas.image = {filled, height, width, width, 1};
    canvas.back_buffer = canvas.front_buffer, canvas.front_buffer = filled;
}

template <class PixelFn> INLINE void render_image(Canvas &canvas, int height, int width, PixelFn compute_pixel) {
    PARALLEL_FOR(i, height * width) canvas.back_buffer[i] = compute_pixel(i / width, i % width);
    swap_buffers(canvas, height, width);
}

template <class MapFn> INLINE void map_pixels(Canvas &canvas, MapFn map_pixel) {
    const StridedImage in = canvas.image;
    render_image(canvas, in.height, in.width, [&](int y, int x) { return map_pixel(in.get_pixel(y, x)); });
}
