"""A proxy on the loopback interface that holds each connection to 20 MB/s in each direction."""

import contextlib
import socket
import sys
import threading
import time

RATE = 20e6


def relay(source, target):
    buffer, due = memoryview(bytearray(1 << 18)), 0.0
    with contextlib.suppress(OSError):
        while size := source.recv_into(buffer):
            # An idle connection saves up no more than a hundredth of a second.
            due = max(due, time.monotonic() - 0.01) + size / RATE
            time.sleep(max(due - time.monotonic(), 0))
            target.sendall(buffer[:size])
        target.shutdown(socket.SHUT_WR)


def serve(upstream_port):
    with socket.create_server(("127.0.0.1", 0)) as server:
        print(server.getsockname()[1], flush=True)
        while True:
            ends = server.accept()[0], socket.create_connection(("127.0.0.1", upstream_port))
            for pair in ends, ends[::-1]:
                pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=relay, args=pair, daemon=True).start()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
