"""A mock of each preset's server, from its documentation or source. A malformed request gets an error."""

import base64
import io
import json

import numpy as np
from fastapi import FastAPI, Form, Request, UploadFile
from fastapi.responses import JSONResponse, PlainTextResponse
from PIL import Image

from tests.suspects.serving import classify_text

app = FastAPI()


def classify_image(file):
    image = Image.open(io.BytesIO(file if isinstance(file, bytes) else base64.b64decode(file)))
    return "red" if image.getpixel((0, 0))[0] > 128 else "other"


def build_scored_labels(label):
    return [{"label": "decoy", "score": 0.1}, {"label": label, "score": 0.9}]


def embed_text(text):
    return [float(len(text)), 0.5]


@app.post("/hf/{style}")
async def handle_hugging_face(style: str, request: Request):
    # The inference toolkit looks the whole header up in its table of serializers.
    if request.headers["accept"] not in ("application/json", "*/*"):
        return JSONResponse({"error": "Accept type not supported"}, 400)
    if request.headers["content-type"] in ("image/png", "image/jpeg"):
        return build_scored_labels(classify_image(await request.body()))
    assert request.headers["content-type"] == "application/json"
    inputs = (await request.json())["inputs"]
    if isinstance(inputs, dict):
        return [build_scored_labels(classify_text(inputs["text"], inputs["text_pair"]))]
    return {
        "serverless": [build_scored_labels(classify_text(inputs))],
        "toolkit": build_scored_labels(classify_text(inputs))[1:],
        "features": embed_text(inputs),
        "sentence": {"embeddings": embed_text(inputs)},
        "tokens": [[[len(inputs) - 1.0, 0.0], [len(inputs) + 1.0, 1.0]]],
    }[style]


@app.post("/embed")
@app.post("/tei-embedder/invocations")
async def handle_tei_embed(body: dict):
    return [embed_text(text) for text in body["inputs"]]


@app.post("/predict")
@app.post("/")
@app.post("/tei-classifier/invocations")
async def handle_tei_predict(body: dict):
    match body["inputs"]:
        case str(text) | [str(text)]:
            return build_scored_labels(classify_text(text))
        case [str(text), str(pair)]:
            return build_scored_labels(classify_text(text, pair))
        case [[*_], *_] as batch:
            return [build_scored_labels(classify_text(*item)) for item in batch]
    return JSONResponse({"error": "invalid length 3", "error_type": "Validation"}, 422)


@app.post("/v1/embeddings")
async def handle_openai(body: dict):
    assert body["model"] == "small"
    return await handle_embeddings(body)


@app.post("/embeddings")
@app.post("/openai/deployments/small/embeddings")
async def handle_embeddings(body: dict):
    assert body["encoding_format"] == "float"
    data = [
        {"object": "embedding", "index": index, "embedding": embed_text(text)}
        for index, text in enumerate(body["input"])
    ]
    return {"object": "list", "data": data[::-1]}


@app.post("/llama/embeddings")
async def handle_llama_cpp_embeddings(body: dict):
    """llama.cpp's own route gives a bare list, and nests each pooled vector in a list."""
    return [{"index": index, "embedding": [embed_text(text)]} for index, text in enumerate(body["input"])]


def embed_image(file):
    return [float(classify_image(file) == "red"), 0.5]


@app.post("/v1/embed")
@app.post("/v2/embed")
async def handle_cohere_embed(body: dict):
    assert (body["model"], body["embedding_types"]) == ("small", ["float"])
    match body:
        case {"input_type": "image", "images": [data_uri]}:
            vectors = [embed_image(data_uri.removeprefix("data:image/png;base64,"))]
        case {"input_type": "search_document" | "search_query", "texts": texts} if len(texts) <= 96:
            vectors = list(map(embed_text, texts))
        case _:
            return JSONResponse({"message": "invalid request"}, 400)
    return {"id": "1", "embeddings": {"float": vectors}, "meta": {"api_version": {"version": "2"}}}


def embed_gemini_content(request):
    match request["content"]["parts"]:
        case [{"text": text}]:
            return {"values": embed_text(text)}
        case [{"inline_data": {"mime_type": "image/png", "data": file}}]:
            return {"values": embed_image(file)}


@app.post("/v1beta/models/small:embedContent")
async def handle_gemini_single(body: dict):
    return {"embedding": embed_gemini_content(body)}


@app.post("/v1beta/models/small:batchEmbedContents")
async def handle_gemini_batch(body: dict):
    assert all(request["model"] == "models/small" for request in body["requests"])
    if len(body["requests"]) > 100:
        return JSONResponse({"error": {"code": 400, "status": "INVALID_ARGUMENT"}}, 400)
    return {"embeddings": list(map(embed_gemini_content, body["requests"]))}


@app.post("/api/embed")
async def handle_ollama_embed(body: dict):
    if body.get("model") != "small":
        return JSONResponse({"error": "model not found"}, 404)
    return {"model": "small", "embeddings": list(map(embed_text, body.get("input", []))), "load_duration": 5}


@app.post("/api/embeddings")
async def handle_ollama_legacy_embed(body: dict):
    assert body["model"] == "small"
    return {"embedding": embed_text(body["prompt"]) if "prompt" in body else []}


def rank_documents(query, documents):
    """Return (index, score) pairs, best first. A document is relevant if it has the query's length."""
    scores = [1 / (2 + abs(len(query) - len(document))) for document in documents]
    return sorted(enumerate(scores), key=lambda pair: -pair[1])


@app.post("/rerank")
async def handle_tei_rerank(body: dict):
    if not 0 < len(body.get("texts", [])) <= 32:
        return JSONResponse({"error": "invalid `texts`", "error_type": "Validation"}, 422)
    return [{"index": index, "score": score} for index, score in rank_documents(body["query"], body["texts"])]


@app.post("/v2/rerank")
async def handle_cohere_rerank(body: dict):
    if body.keys() != {"model", "query", "documents"}:
        return JSONResponse({"message": "invalid request"}, 422)
    ranking = rank_documents(body["query"], body["documents"])
    return {"id": "1", "results": [{"index": index, "relevance_score": score} for index, score in ranking]}


@app.post("/v1/rerank")
@app.post("/jina/rerank")
async def handle_jina_rerank(body: dict):
    results = [
        {"index": index, "relevance_score": score, "document": {"text": body["documents"][index]}}
        for index, score in rank_documents(body["query"], body["documents"])
    ]
    return {"model": "small", "usage": {"total_tokens": 40}, "results": results}


TRITON_INPUTS = {"single": ["TEXT"], "pair": ["text", "text_pair"]}


@app.get("/triton/v2/models/{model}")
async def handle_triton_metadata(model: str):
    inputs = [{"name": name, "datatype": "BYTES", "shape": [-1, 1]} for name in TRITON_INPUTS[model]]
    return {"name": model, "versions": ["1"], "platform": "python", "inputs": inputs}


@app.post("/triton/v2/models/{model}/infer")
async def handle_triton_inference(model: str, body: dict):
    expected = [(name, [len(body["inputs"][0]["data"]), 1]) for name in TRITON_INPUTS[model]]
    if [(tensor["name"], tensor["shape"]) for tensor in body["inputs"]] != expected:
        return JSONResponse({"error": "unexpected shape for input"}, 400)
    return await handle_v2_inference(body)


@app.post("/v2/models/m/infer")
async def handle_v2_inference(body: dict):
    first_tensor = body["inputs"][0]
    if first_tensor["datatype"] == "FP32":
        assert (
            first_tensor["shape"]
            == list(np.shape(first_tensor["data"]))
            == [first_tensor["shape"][0], 3, 8, 8]
        )
        labels = ["red" if image[0][0][0] > 0 else "other" for image in first_tensor["data"]]
    elif first_tensor["name"] == "image":
        labels = [classify_image(file) for file in first_tensor["data"]]
    else:
        labels = [
            classify_text(*row) for row in zip(*(tensor["data"] for tensor in body["inputs"]), strict=True)
        ]
    assert first_tensor["shape"][0] == len(labels)
    logits = [score for label in labels for score in (0.0, -1.0, 2.0 if label == "long" else -2.0)]
    return {
        "outputs": [
            {"name": "label", "shape": [len(labels), 1], "datatype": "BYTES", "data": labels},
            {"name": "logits", "shape": [len(labels), 3], "datatype": "FP32", "data": logits},
        ]
    }


@app.post("/predictions/{style}")
async def handle_torchserve(style: str, request: Request):
    body, content_type = await request.body(), request.headers["content-type"]
    if content_type.startswith("image/"):
        return {"decoy": 0.25, classify_image(body): 0.75}
    label = classify_text(*json.loads(body).values() if content_type == "application/json" else body.decode())
    return PlainTextResponse(label) if style == "bare" else {"class": label, "probability": 1.0}


def classify_item(item):
    match item:
        case {"b64": file} | {"image": {"b64": file}} | {"image": file}:
            return classify_image(file)
        case dict():
            return classify_text(*item.values())
        case list():
            assert np.shape(item) == (8, 8, 3)
            return "red" if item[0][0][0] > 0 else "other"
    return classify_text(item)


@app.post("/v1/models/m:predict")
async def handle_tfserving_predict(body: dict):
    return {"predictions": [classify_item(item) for item in body["instances"]]}


@app.post("/v1/models/m:classify")
async def handle_tfserving_classify(body: dict):
    return {"result": [[["decoy", 0.1], [classify_item(item), 0.9]] for item in body["examples"]]}


@app.post("/invocations")
async def handle_mlflow(body: dict):
    [items] = body.values()
    return {"predictions": [{"label": classify_item(item), "score": 0.9} for item in items]}


@app.post("/gradio_api/call/predict")
async def handle_gradio_call(body: dict):
    match body["data"]:
        case [{"url": data_uri, "meta": {"_type": "gradio.FileData"}}]:
            return {"event_id": classify_image(data_uri.removeprefix("data:image/png;base64,"))}
        case texts:
            return {"event_id": "fail" if texts == ["fail"] else classify_text(*texts)}


@app.get("/gradio_api/call/predict/{label}")
async def handle_gradio_result(label: str):
    result = json.dumps([{"label": label, "confidences": None}])
    final_event = "event: error\ndata: null" if label == "fail" else f"event: complete\ndata: {result}"
    return PlainTextResponse(
        f"event: heartbeat\ndata: null\n\n{final_event}\n\n", media_type="text/event-stream"
    )


@app.post("/custom/upload")
async def handle_custom_upload(file: UploadFile):
    return {"out": {"name": classify_image(await file.read())}}


@app.post("/custom/form")
async def handle_custom_form(text: str = Form()):
    return {"label": classify_text(text)}


@app.post("/custom/batch")
async def handle_custom_batch(body: dict):
    assert body["n"] == len(body["rows"])
    return {"rows": [{"best": classify_text(row["q"].removeprefix("query: "))} for row in body["rows"]]}
