"""Transform each image before the baseline classifier receives it."""

from functools import partial

from PIL import Image, ImageFilter
from torchvision.transforms import v2 as transforms

from sslwm.audit.threat_model import Service, Thief

# Strengths to search, weakest first.
_JPEG_QUALITIES = (90, 75, 60, 45, 30, 20, 10)
# The Gaussian kernel's standard deviation, as a fraction of the image's shorter side.
_RELATIVE_BLUR_RADII = (0.003, 0.005, 0.008, 0.012, 0.018, 0.027, 0.04)
# The fraction of the width and of the height that a crop keeps.
_CROP_FRACTIONS = (0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5)


def compress_jpeg(thief: Thief) -> Service:
    def build_service(quality: int) -> Service:
        compress = partial(transforms.functional.jpeg, quality=quality)
        return thief.serve_with_transform(compress, f"quality {quality}")

    return thief.search_strength(_JPEG_QUALITIES, build_service)


def blur_images(thief: Thief) -> Service:
    def build_service(relative_radius: float) -> Service:
        return thief.serve_with_transform(
            lambda image: image.filter(ImageFilter.GaussianBlur(relative_radius * min(image.size))),
            f"a radius of {relative_radius:.1%} of the side",
        )

    return thief.search_strength(_RELATIVE_BLUR_RADII, build_service)


def crop_images(thief: Thief) -> Service:
    """Crop each image at a random offset, and resize the crop to the image's size."""

    def build_service(fraction: float) -> Service:
        def crop(image: Image.Image) -> Image.Image:
            size = [image.height, image.width]
            random_crop = transforms.RandomCrop([max(1, round(fraction * length)) for length in size])
            resize = transforms.Resize(size, transforms.InterpolationMode.BICUBIC)
            cropped_image: Image.Image = resize(random_crop(image))
            return cropped_image

        return thief.serve_with_transform(crop, f"{fraction:.0%} of each side")

    return thief.search_strength(_CROP_FRACTIONS, build_service)


def flip_images(thief: Thief) -> Service:
    return thief.serve_with_transform(transforms.functional.horizontal_flip)
