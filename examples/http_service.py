"""Attack a classifier behind an HTTP service that returns only labels, and fails at random.

The script starts the service itself, on 127.0.0.1.
"""

import io
import json
import random
import threading
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import ProxyHandler, build_opener

import numpy as np
import torch

import patch_env


@contextmanager
def serve_classifier(classifier, failure_rate):
    """Yield the URL of a service that answers `failure_rate` of all requests with error 503.

    A request is a NumPy file of uint8 images [batch, 3, height, width], and the response is a
    JSON list of their labels.
    """
    failure_rng = random.Random(0)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request_body = self.rfile.read(int(self.headers["Content-Length"]))
            if failure_rng.random() < failure_rate:
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)
                return
            images = torch.from_numpy(np.load(io.BytesIO(request_body))) / 255
            with torch.no_grad():
                labels = classifier.logits(images).argmax(1).tolist()
            self.send_response(HTTPStatus.OK)
            self.end_headers()
            self.wfile.write(json.dumps(labels).encode())

        def log_message(self, *arguments):
            """Suppress the access log."""

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def create_remote_victim(url, size, class_count):
    """Return a victim that queries the service. `Victim` retries failures and limits the rate."""
    opener = build_opener(ProxyHandler({}))  # A local service needs no proxy.

    def fetch_labels(images):
        request_body = io.BytesIO()
        np.save(request_body, np.rint(images * 255).astype(np.uint8))
        with opener.open(url, request_body.getvalue(), timeout=30) as response:
            return json.load(response)

    return patch_env.Victim(
        fetch_labels, numpy=True, size=size, classes=class_count, calls_per_second=100
    )


def main(model="resnet50", failure_rate=0.1, size=None, class_count=1000, **attack_settings):
    classifier = patch_env.Victim(model, size=size)
    with serve_classifier(classifier, failure_rate) as url:
        victim = create_remote_victim(url, classifier.size, class_count)
        result = patch_env.attack(victim=victim, budget=100, **attack_settings)
    print(f"{result.status} in {result.queries} queries, over {result.area:.1%} of the image")
    return result


if __name__ == "__main__":
    main()
