/* The optional extension fastload.image._kernel. It validates every shape, and releases the GIL for pixel work.
 *
 * An image is a buffer of (channels, height, width) bytes with any strides. _kernel.pyi has the signatures.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "affine.h"
#include "colour.h"
#include "convolve.h"
#include "decode.h"
#include "filters.h"
#include "look_up.h"
#include "markers.h"
#include "recode.h"
#include "resize.h"

enum { MAX_ARGUMENTS = 10, MAX_SIDE = 1 << 24, MAX_PIXELS = 1 << 30 };
enum { CHANGES_SIZE = 1, REQUIRES_RGB = 2, OUTPUTS_GRAY = 4 };

static const struct {
    const char *name;
    OperationFn *run;
    int flags;
} OPERATIONS[] = {
    {"affine", apply_affine, CHANGES_SIZE},
    {"grey", convert_to_gray, REQUIRES_RGB | OUTPUTS_GRAY},
    {"brightness", adjust_brightness, 0},
    {"contrast", adjust_contrast, 0},
    {"saturation", adjust_saturation, REQUIRES_RGB},
    {"hue", adjust_hue, REQUIRES_RGB},
    {"autocontrast", apply_autocontrast, 0},
    {"equalize", equalize_histogram, 0},
    {"sharpness", adjust_sharpness, 0},
    {"gaussian_blur", apply_gaussian_blur, 0},
    {NULL},
};

typedef struct {
    Py_buffer source, target;
    Image in, out;
} BufferPair;

static int parse_image(const Py_buffer *view, Image *image) {
    if (view->ndim != 3 || !view->len) return 0;
    const Py_ssize_t *shape = view->shape, *strides = view->strides;
    /* The stride of an axis of length 1 is arbitrary, so the contiguous stride replaces it. */
    Size column_stride = shape[2] > 1 ? strides[2] : view->itemsize,
         row_stride = shape[1] > 1 ? strides[1] : shape[2] * column_stride;
    *image = (Image){view->buf, shape[0], shape[1], shape[2], shape[0] > 1 ? strides[0] : shape[1] * row_stride,
                     row_stride, column_stride};
    return (shape[0] == 1 || shape[0] == 3) && shape[1] < MAX_SIDE && shape[2] < MAX_SIDE &&
           (shape[1] + 4) * (shape[2] + 4) <= MAX_PIXELS;
}

static PyObject *release_buffers(BufferPair *pair, int status) {
    PyBuffer_Release(&pair->source);
    PyBuffer_Release(&pair->target);
    if (status == STATUS_BAD_ARGUMENTS)
        return PyErr_Format(
            PyExc_ValueError,
            "the shapes, dtypes or strides of source and target, or the arguments, do not fit the operation");
    return status == STATUS_OK ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static int acquire_buffers(PyObject *source, PyObject *target, BufferPair *pair) {
    if (PyObject_GetBuffer(source, &pair->source, PyBUF_STRIDES)) return 0;
    if (PyObject_GetBuffer(target, &pair->target, PyBUF_STRIDES | PyBUF_WRITABLE)) {
        PyBuffer_Release(&pair->source);
        return 0;
    }
    if (pair->source.itemsize == 1 && parse_image(&pair->source, &pair->in) && parse_image(&pair->target, &pair->out))
        return 1;
    release_buffers(pair, STATUS_BAD_ARGUMENTS);
    return 0;
}

static int is_contiguous(Image image) {
    return image.column_stride == 1 && image.row_stride == image.width &&
           image.plane_stride == image.height * image.width;
}

static int has_dense_rows(Image image) {
    return image.column_stride == 1 || (image.channels == 3 && image.column_stride == 3 && image.plane_stride == 1);
}

static int is_same_size(Image in, Image out) { return in.height == out.height && in.width == out.width; }

static Image create_contiguous_copy(Image in) {
    Image copy = allocate_image(in.channels, in.height, in.width);
    if (copy.data) copy_image(in, copy);
    return copy;
}

static int validate_and_run(OperationFn *operation, int flags, Image in, Image out, const double *arguments) {
    if (!is_contiguous(out) || out.channels != (flags & OUTPUTS_GRAY ? 1 : in.channels) ||
        (flags & REQUIRES_RGB && in.channels != 3) || !(flags & CHANGES_SIZE || is_same_size(in, out)))
        return STATUS_BAD_ARGUMENTS;
    if (is_contiguous(in)) return operation(in, out, arguments);
    Image copy = create_contiguous_copy(in);
    int status = copy.data ? operation(copy, out, arguments) : STATUS_NO_MEMORY;
    free(copy.data);
    return status;
}

static PyObject *py_run(PyObject *module, PyObject *args) {
    const char *name;
    PyObject *source, *target;
    double arguments[MAX_ARGUMENTS] = {0};
    BufferPair pair;
    if (!PyArg_ParseTuple(args, "sOO|dddddddddd", &name, &source, &target, arguments, arguments + 1, arguments + 2,
                          arguments + 3, arguments + 4, arguments + 5, arguments + 6, arguments + 7, arguments + 8,
                          arguments + 9) ||
        !acquire_buffers(source, target, &pair))
        return NULL;
    int index = 0, status = STATUS_BAD_ARGUMENTS, is_valid = pair.target.itemsize == 1;
    while (OPERATIONS[index].name && strcmp(OPERATIONS[index].name, name)) index++;
    for (int i = 0; i < MAX_ARGUMENTS; i++) is_valid &= fabs(arguments[i]) <= 1e6;
    if (is_valid && OPERATIONS[index].name) {
        Py_BEGIN_ALLOW_THREADS
        status = validate_and_run(OPERATIONS[index].run, OPERATIONS[index].flags, pair.in, pair.out, arguments);
        Py_END_ALLOW_THREADS
    }
    return release_buffers(&pair, status);
}

static PyObject *py_taps(PyObject *module, PyObject *args) {
    int length, line_count, filter, uses_int16, status;
    float start, end;
    if (!PyArg_ParseTuple(args, "iffiip", &length, &start, &end, &line_count, &filter, &uses_int16)) return NULL;
    if (!(0 <= start && start <= end && end <= length && 0 < length && length < MAX_SIDE && 0 < line_count &&
          line_count < MAX_SIDE && NEAREST <= filter && filter <= HAMMING))
        return PyErr_Format(PyExc_ValueError, "the arguments do not fit: expected 0 <= start <= end <= length, "
                                              "length and line_count in [1, 2**24), and filter in [0, 5]");
    Axis axis = create_axis(length, start, end, line_count, filter);
    Taps taps = {line_count, 2 + (filter == NEAREST ? 1 : get_max_tap_count(axis)), NULL};
    Py_BEGIN_ALLOW_THREADS
    taps.values = calloc(line_count * taps.pitch, sizeof(int32_t));
    status = taps.values ? compute_taps(axis, filter, uses_int16, taps) : STATUS_NO_MEMORY;
    Py_END_ALLOW_THREADS
    Size size = status == STATUS_OK ? line_count * taps.pitch * sizeof(int32_t) : 0;
    PyObject *bytes =
        status == STATUS_NO_MEMORY ? PyErr_NoMemory() : PyBytes_FromStringAndSize((char *)taps.values, size);
    free(taps.values);
    return bytes;
}

static int parse_taps(const Py_buffer *view, Size line_count, Taps *taps) {
    *taps = (Taps){view->len ? line_count : 0, view->len / line_count / sizeof(int32_t), view->buf};
    return !view->len || taps->pitch > 2;
}

/* `tables` holds the vertical and then the horizontal weights. `out` is contiguous. */
typedef int FilterFn(Image in, const Py_buffer *tables, int option, Image out);

static int resize_with_tables(Image in, const Py_buffer *tables, int is_vertical_first, Image out) {
    Taps vertical, horizontal;
    int is_valid = parse_taps(tables, out.height, &vertical) && parse_taps(tables + 1, out.width, &horizontal);
    return is_valid ? resize_image(in, vertical, horizontal, is_vertical_first, out) : STATUS_BAD_ARGUMENTS;
}

static int convolve_with_tables(Image in, const Py_buffer *tables, int unused, Image out) {
    Weights vertical = {tables[0].buf, tables[0].len / sizeof(float)},
            horizontal = {tables[1].buf, tables[1].len / sizeof(float)};
    return is_same_size(in, out) ? convolve_image(in, horizontal, vertical, out) : STATUS_BAD_ARGUMENTS;
}

static int validate_and_filter(FilterFn *filter, int (*supports_layout)(Image), Image in, const Py_buffer *tables,
                               int option, Image out) {
    if (!is_contiguous(out) || out.channels != in.channels || ((uintptr_t)tables[0].buf | (uintptr_t)tables[1].buf) % 4)
        return STATUS_BAD_ARGUMENTS;
    if (supports_layout(in)) return filter(in, tables, option, out);
    Image copy = create_contiguous_copy(in);
    int status = copy.data ? filter(copy, tables, option, out) : STATUS_NO_MEMORY;
    free(copy.data);
    return status;
}

static PyObject *run_filter(FilterFn *filter, int (*supports_layout)(Image), PyObject *args) {
    PyObject *source, *target, *result = NULL;
    Py_buffer tables[2];
    int option = 0, status = STATUS_BAD_ARGUMENTS;
    BufferPair pair;
    if (!PyArg_ParseTuple(args, "OOy*y*|p", &source, &target, tables, tables + 1, &option)) return NULL;
    if (acquire_buffers(source, target, &pair)) {
        Py_BEGIN_ALLOW_THREADS
        if (pair.target.itemsize == 1)
            status = validate_and_filter(filter, supports_layout, pair.in, tables, option, pair.out);
        Py_END_ALLOW_THREADS
        result = release_buffers(&pair, status);
    }
    PyBuffer_Release(tables);
    PyBuffer_Release(tables + 1);
    return result;
}

static PyObject *py_resize(PyObject *module, PyObject *args) {
    return run_filter(resize_with_tables, has_dense_rows, args);
}
static PyObject *py_convolve(PyObject *module, PyObject *args) {
    return run_filter(convolve_with_tables, is_contiguous, args);
}

static PyObject *py_write(PyObject *module, PyObject *args) {
    PyObject *source, *target, *table_bytes = NULL;
    BufferPair pair;
    if (!PyArg_ParseTuple(args, "OO|S", &source, &target, &table_bytes) || !acquire_buffers(source, target, &pair))
        return NULL;
    const char *tables = table_bytes ? PyBytes_AsString(table_bytes) : NULL;
    Size item_size = pair.target.itemsize;
    if (pair.in.channels != pair.out.channels || !is_same_size(pair.in, pair.out) ||
        (tables ? PyBytes_Size(table_bytes) != pair.in.channels * 256 * item_size : item_size != 1))
        return release_buffers(&pair, STATUS_BAD_ARGUMENTS);
    Py_BEGIN_ALLOW_THREADS
    if (tables) apply_lookup_tables(pair.in, tables, item_size, pair.out);
    else copy_image(pair.in, pair.out);
    Py_END_ALLOW_THREADS
    return release_buffers(&pair, STATUS_OK);
}

static PyObject *py_decode(PyObject *module, PyObject *args) {
    Py_buffer file, target;
    PyObject *pixels;
    JpegFrame frame;
    Image out;
    Size pixel_count = 0, *q = frame.quantization_offsets, (*h)[2] = frame.huffman_offsets;
    if (!PyArg_ParseTuple(args, "y*Oiiiiiiiin(nnnnnnnnn)", &file, &pixels, &frame.height, &frame.width,
                          &frame.components, &frame.h_sampling, &frame.v_sampling, &frame.restart_interval, &frame.top,
                          &frame.left, &frame.scan_offset, q, h[0], h[0] + 1, q + 1, h[1], h[1] + 1, q + 2, h[2],
                          h[2] + 1))
        return NULL;
    if (PyObject_GetBuffer(pixels, &target, PyBUF_STRIDES | PyBUF_WRITABLE)) return PyBuffer_Release(&file), NULL;
    if (target.itemsize == 1 && parse_image(&target, &out) && is_contiguous(out)) {
        Py_BEGIN_ALLOW_THREADS
        pixel_count = decode_jpeg(&frame, file.buf, file.len, out);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&file);
    PyBuffer_Release(&target);
    return PyLong_FromSsize_t(pixel_count);
}

static PyObject *py_tokenize(PyObject *module, PyObject *args) {
    Py_buffer file, tokens;
    JpegFrame frame = {0};
    Size count = 0, *q = frame.quantization_offsets, (*h)[2] = frame.huffman_offsets;
    if (!PyArg_ParseTuple(args, "y*w*iiiiiin(nnnnnnnnn)", &file, &tokens, &frame.height, &frame.width,
                          &frame.components, &frame.h_sampling, &frame.v_sampling, &frame.restart_interval,
                          &frame.scan_offset, q, h[0], h[0] + 1, q + 1, h[1], h[1] + 1, q + 2, h[2], h[2] + 1))
        return NULL;
    if (is_valid_frame(&frame, file.len) && (uintptr_t)tokens.buf % sizeof(Token) == 0) {
        Py_BEGIN_ALLOW_THREADS
        count = tokenize_scan(&frame, file.buf, file.len, tokens.buf, tokens.len / sizeof(Token));
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&file);
    PyBuffer_Release(&tokens);
    return PyLong_FromSsize_t(count);
}

static PyObject *py_write_scan(PyObject *module, PyObject *args) {
    Py_buffer tokens, header_suffix, out;
    Py_ssize_t blocks_per_interval, length = 0;
    if (!PyArg_ParseTuple(args, "y*ny*w*", &tokens, &blocks_per_interval, &header_suffix, &out)) return NULL;
    if ((uintptr_t)tokens.buf % sizeof(Token) == 0) {
        Py_BEGIN_ALLOW_THREADS
        length = write_scan(tokens.buf, tokens.len / sizeof(Token), blocks_per_interval, header_suffix.buf,
                            header_suffix.len, out.buf, out.len);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&tokens);
    PyBuffer_Release(&header_suffix);
    PyBuffer_Release(&out);
    return PyLong_FromSsize_t(length);
}

static PyObject *py_count_restarts(PyObject *module, PyObject *args) {
    Py_buffer data;
    Py_ssize_t scan_offset;
    if (!PyArg_ParseTuple(args, "y*n", &data, &scan_offset)) return NULL;
    Size count = scan_offset < 0 ? -1 : count_restart_markers(data.buf, data.len, scan_offset);
    PyBuffer_Release(&data);
    return PyLong_FromSsize_t(count);
}

static PyObject *py_splice(PyObject *module, PyObject *args) {
    Py_buffer data, first_intervals, out;
    Py_ssize_t scan_offset, interval_count, length = 0;
    if (!PyArg_ParseTuple(args, "y*ny*nw*", &data, &scan_offset, &first_intervals, &interval_count, &out)) return NULL;
    if (0 <= scan_offset && scan_offset < data.len && data.len <= out.len)
        length = splice_intervals(data.buf, data.len, scan_offset, first_intervals.buf, first_intervals.len / 8,
                                  interval_count, out.buf);
    PyBuffer_Release(&data);
    PyBuffer_Release(&first_intervals);
    PyBuffer_Release(&out);
    return PyLong_FromSsize_t(length);
}

static PyMethodDef methods[] = {
    {"run", py_run, METH_VARARGS, NULL},
    {"taps", py_taps, METH_VARARGS, NULL},
    {"resize", py_resize, METH_VARARGS, NULL},
    {"convolve", py_convolve, METH_VARARGS, NULL},
    {"write", py_write, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {"tokenise", py_tokenize, METH_VARARGS, NULL},
    {"write_scan", py_write_scan, METH_VARARGS, NULL},
    {"count_restarts", py_count_restarts, METH_VARARGS, NULL},
    {"splice", py_splice, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef module_definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&module_definition); }
