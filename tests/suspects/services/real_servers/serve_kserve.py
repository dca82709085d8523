import base64
import io
import sys

import kserve
import numpy as np
import uvicorn
from kserve.model_server import app
from kserve.protocol.rest.server import RESTServer
from PIL import Image


class Model(kserve.Model):
    def predict(self, payload, headers=None):
        first_column, *_ = columns = [tensor.as_numpy() for tensor in payload.inputs]
        if payload.inputs[0].datatype == "FP32":
            result, datatype = first_column.mean(axis=(2, 3)), "FP32"
        else:
            labels = [classify(*row) for row in zip(*columns, strict=True)]
            result, datatype = np.array(labels, dtype=object), "BYTES"
        output = kserve.InferOutput("output", list(result.shape), datatype)
        output.set_data_from_numpy(result, binary_data=False)
        return kserve.InferResponse("1", self.name, [output])


def classify(*texts):
    if not texts[0].startswith("iVBOR"):
        return "long" if len("".join(texts)) >= 6 else "short"
    return "red" if Image.open(io.BytesIO(base64.b64decode(texts[0]))).getpixel((0, 0))[0] > 128 else "other"


model, port = Model("m"), int(sys.argv.pop())
model.ready = True
server = kserve.ModelServer(enable_grpc=False)
server.register_model(model)
# `server.start` would listen on every interface.
RESTServer(app, server.dataplane, server.model_repository_extension, port).create_application()
uvicorn.run(app, host="127.0.0.1", port=port)
