"""Serves an exported policy to this machine over HTTP. It needs ONNX Runtime, and no qiln or JAX.

    qiln export --run_dir=runs/cartpole --out=policy.onnx
    python examples/serve.py policy.onnx
    curl 127.0.0.1:8000 -d '{"observation": [[0, 0, 0.1, 0]]}'

A request holds a batch of each input, by name. The server remembers nothing: for a policy with
memory, leave the `state.*` inputs out at an episode's start, then send back each `next_state.*`.
"""

import argparse
import json
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnxruntime


def answer(session, request):
    inputs = {}
    for wanted in session.get_inputs():  # The observation comes first.
        dtype = wanted.type.removeprefix("tensor(").removesuffix(")")
        dtype = "float32" if dtype == "float" else dtype
        if wanted.name in request:
            inputs[wanted.name] = np.asarray(request[wanted.name], dtype)
        elif wanted.name.startswith("state."):
            batch = len(next(iter(inputs.values())))
            inputs[wanted.name] = np.zeros((batch, *wanted.shape[1:]), dtype)
        else:
            raise ValueError(f"The request lacks {wanted.name!r}.")
    outputs = zip(session.get_outputs(), session.run(None, inputs), strict=True)
    return {output.name: value.tolist() for output, value in outputs}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, reply = HTTPStatus.OK, answer(self.server.session, request)
        except Exception as error:  # ONNX Runtime's errors share no narrower class.
            status, reply = HTTPStatus.BAD_REQUEST, {"error": str(error)}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode() + b"\n")


def main():
    parser = argparse.ArgumentParser(description="Serves an exported policy to this machine.")
    parser.add_argument("policy", help="A file from `qiln export` that ends in .onnx.")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port.")
    options = parser.parse_args()

    with ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server:
        server.session = onnxruntime.InferenceSession(options.policy)
        print(f"Serving on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
