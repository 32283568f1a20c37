"""A forwarded port, as `ssh -L` makes, which a test can cut and restore."""

import contextlib
import select
import socket
import socketserver
import threading


class Tunnel(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, url):
        self.is_cut, target = False, ("127.0.0.1", int(url.rpartition(":")[2]))
        tunnel = self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with socket.create_connection(target) as far, contextlib.suppress(OSError):
                    other = {self.request: far, far: self.request}
                    while not tunnel.is_cut:
                        for side in select.select(list(other), [], [], 0.1)[0]:
                            if not (data := side.recv(65536)):
                                return
                            other[side].sendall(data)

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.is_cut = True
        self.shutdown()
        super().__exit__(*error)
