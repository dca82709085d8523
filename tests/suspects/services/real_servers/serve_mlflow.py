"""MLflow's scoring server, with one model per path: /text, /pair and /image."""

import io
import sys

import mlflow.pyfunc
import pandas
import uvicorn
from fastapi import FastAPI
from mlflow.models import ModelSignature
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, Schema
from PIL import Image


class Model(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        if "image" in model_input:
            pixels = [Image.open(io.BytesIO(file)).getpixel((0, 0)) for file in model_input["image"]]
            return ["red" if pixel[0] > 128 else "other" for pixel in pixels]
        labels = ["long" if len("".join(row)) >= 6 else "short" for row in model_input.to_numpy()]
        return pandas.DataFrame({"label": labels, "score": 0.9})


app = FastAPI()
for name, columns in {
    "text": [ColSpec("string")],
    "pair": [ColSpec("string", "text"), ColSpec("string", "text_pair")],
    "image": [ColSpec("binary", "image")],
}.items():
    signature = ModelSignature(Schema(columns))
    mlflow.pyfunc.save_model(name, python_model=Model(), signature=signature, pip_requirements=[])
    app.mount(f"/{name}", scoring_server.init(mlflow.pyfunc.load_model(name)))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]))
