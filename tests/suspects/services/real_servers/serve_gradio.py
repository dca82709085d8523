import sys

import gradio


def classify_texts(*texts):
    if texts == ("fail",):
        raise ValueError("refused")
    return {"decoy": 0.1, "long" if len("".join(texts)) >= 6 else "short": 0.9}


def classify_image(image):
    return "red" if image[0, 0, 0] > 128 else "other"


with gradio.Blocks(analytics_enabled=False) as app:
    text, text_pair, image, label = gradio.Textbox(), gradio.Textbox(), gradio.Image(), gradio.Label()
    gradio.Button().click(classify_texts, text, label, api_name="predict")
    gradio.Button().click(classify_texts, [text, text_pair], label, api_name="pair")
    gradio.Button().click(classify_image, image, label, api_name="image")
app.launch(server_name="127.0.0.1", server_port=int(sys.argv[1]), ssr_mode=False)
