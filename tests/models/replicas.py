"""Starts Ray on this machine, deploys the example, and checks its answers over HTTP."""

import concurrent.futures
import http.client
import json
import socket

import ray
import torch
from ray import serve

from examples.serve_with_ray import IMAGE, build, make_model

with socket.create_server(("127.0.0.1", 0)) as probe:
    PORT = probe.getsockname()[1]


def classify(image):
    connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=120)
    connection.request("POST", "/", json.dumps(image.tolist()))
    return json.load(connection.getresponse())


ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20)
try:
    serve.start(http_options={"host": "127.0.0.1", "port": PORT})
    serve.run(build({"replicas": "2", "device": "cpu"}))
    assert serve.status().applications["default"].deployments["Classifier"].replica_states == {"RUNNING": 2}
    images = torch.randn(12, *IMAGE)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        torch.testing.assert_close(torch.tensor(list(pool.map(classify, images))), make_model()(images))
finally:
    ray.shutdown()
