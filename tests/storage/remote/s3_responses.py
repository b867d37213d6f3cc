"""Responses that the test servers return."""

KEYS_PER_PAGE = 20  # keys per page of an S3 listing


def build_s3_error(request_head, status, code, region="us-east-1"):
    """Returns an S3 error response, for a proxy's `override_response`."""
    body = (
        b""
        if request_head.startswith("HEAD")
        else f"<Error><Code>{code}</Code><Region>{region}</Region></Error>".encode()
    )
    response_head = (
        f"HTTP/1.1 {status} No\r\nx-amz-bucket-region: {region}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return response_head.encode() + body
