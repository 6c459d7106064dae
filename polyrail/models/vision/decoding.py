"""Decodes an image's file as transformers' loader does, within limits that are checked first."""

from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError

from polyrail.errors import RequestError, first_line

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow reads many more, some of them by running other programs."""


def decode(content: bytes, max_pixels: int) -> Image.Image:
    """Applies the EXIF rotation and drops any alpha. An animation gives its first frame."""
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        image = Image.open(BytesIO(content), formats=formats)  # This reads only the header.
        check_size(image, max_pixels)
        return ImageOps.exif_transpose(image).convert("RGB")
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(
            f"The file is not an image in one of these formats: {', '.join(formats)}. "
            "Convert it to one."
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError("The image has too many pixels to decode. Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise exceptions of many types.
        raise RequestError(f"The image is damaged ({first_line(error)}). Save it again.") from None


def as_file(image: Image.Image, max_pixels: int) -> bytes:
    """A lossless file of an image that a program has already opened."""
    check_size(image, max_pixels)
    file = BytesIO()
    try:
        ImageOps.exif_transpose(image).convert("RGB").save(file, "PNG", compress_level=0)
    except (OSError, ValueError) as error:
        raise RequestError(f"The image cannot be read ({first_line(error)}).") from None
    return file.getvalue()


def check_size(image: Image.Image, max_pixels: int) -> None:
    if image.width * image.height > max_pixels:
        raise RequestError(
            f"The image has {image.width:,} x {image.height:,} pixels, and max_image_pixels is "
            f"{max_pixels:,}. Scale it down."
        )
