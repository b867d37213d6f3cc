"""Runs three loopback servers: moto's S3, aiohttp (with Range support) and http.server (without it)."""

import asyncio
import functools
import http.server
import logging
import sys
import threading

from aiohttp import web
from moto.server import ThreadedMotoServer


class QuietRequestHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


async def main(directory):
    logging.disable()
    s3 = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    s3.start()
    plain_server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(QuietRequestHandler, directory=directory)
    )
    plain_server.socket.listen(128)
    threading.Thread(target=plain_server.serve_forever, daemon=True).start()
    application = web.Application()
    application.router.add_static("/", directory)
    await (runner := web.AppRunner(application)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(s3.get_host_and_port()[1], runner.addresses[0][1], plain_server.server_address[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # stdin closes when the test process exits, for any reason


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
