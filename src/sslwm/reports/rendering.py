"""Rendering an HTML template. Control characters and markup in every value are escaped."""

from base64 import b64encode
from decimal import Decimal
from functools import cache
from io import BytesIO

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from PIL.Image import Image

from sslwm.reports.escaping import escape_control_characters
from sslwm.reports.formatting import format_odds, format_timestamp, round_up_p_value

_THUMBNAIL_SIZE = (256, 256)


def render_page(template: str, **context: object) -> bytes:
    return _build_environment().get_template(template).render(context).encode()


@cache
def _build_environment() -> Environment:
    """Cached, since an environment keeps the templates that it has compiled."""
    environment = Environment(
        loader=PackageLoader("sslwm.reports", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else escape_control_characters(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "short": escape_control_characters,
        "number": "{:,}".format,
        "moment": format_timestamp,
        "probability": _format_probability,
        "odds": format_odds,
        "data_uri": _encode_data_uri,
    }
    return environment


def _format_probability(p_value: float) -> Markup:
    bound = round_up_p_value(p_value)
    if bound >= Decimal("0.001"):
        return Markup.escape(f"{bound:f}")
    return Markup("{}&nbsp;&times;&nbsp;10<sup>&minus;{}</sup>").format(*f"{bound:e}".split("e-"))


def _encode_data_uri(image: Image) -> Markup:
    thumbnail, content = image.copy(), BytesIO()
    thumbnail.thumbnail(_THUMBNAIL_SIZE)
    thumbnail.save(content, "PNG")
    return Markup("data:image/png;base64,{}").format(b64encode(content.getvalue()).decode())
