"""The stored values of a DICOM file's frames, however they are encoded.

This module is also a pydicom plugin for the JPEG family, in which archives store most CT. nnU-Net brings imagecodecs
along, whereas pydicom's usual plugin is under the GPL.
"""

import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import imagecodecs
import numpy as np
from highdicom.frame import decode_frame
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import Decoder

from nnunet_ramp.errors import RampError

_DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
_RLE_HEADER = 64
_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_2000 = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)


def decode(content: Any, indices: Sequence[int]) -> Iterator[NDArray[Any]]:
    """The frames of a file that was opened with its pixels. Colour comes as RGB."""
    syntax = content.file_meta.TransferSyntaxUID
    is_bitmap = content.BitsAllocated == 1 and syntax in (uid.RLELossless, *uid.UncompressedTransferSyntaxes)
    if is_bitmap or syntax == _DEFLATED_FRAMES:
        yield from (_plain_frame(content, index) for index in indices)
    else:
        yield from (frame for frame, _ in _decoder(syntax).iter_array(content, indices=indices, raw=False))


def _plain_frame(content: Any, index: int) -> NDArray[Any]:
    """A frame of one-bit or deflated pixels, as segmentations have them, which pydicom does not read."""
    syntax, size, bits = content.file_meta.TransferSyntaxUID, content.Rows * content.Columns, content.BitsAllocated
    if syntax in uid.UncompressedTransferSyntaxes:
        # One-bit frames follow each other without padding, so a frame may start in the middle of a byte.
        plain = content.PixelData[index * size // 8 : (index + 1) * size // 8 + 1]
    else:
        packed, index = get_frame(content.PixelData, index, number_of_frames=content.get("NumberOfFrames") or 1), 0
        if syntax == _DEFLATED_FRAMES:
            plain = zlib.decompress(packed, -zlib.MAX_WBITS)
        else:
            plain = imagecodecs.packbits_decode(packed[_RLE_HEADER:])
            # Some writers spend a byte on each pixel.
            if len(plain) >= size:
                plain, bits = plain[:size], 8
    return decode_frame(
        plain,
        uid.ExplicitVRLittleEndian,
        content.Rows,
        content.Columns,
        content.SamplesPerPixel,
        bits,
        content.BitsStored,
        content.PhotometricInterpretation,
        content.PixelRepresentation,
        content.get("PlanarConfiguration"),
        index,
    )


@cache
def _decoder(syntax: uid.UID) -> Decoder:
    if is_available(syntax):
        # A decoder of our own leaves those of the caller's pydicom as they are.
        decoder = Decoder(syntax)
        decoder.add_plugin("imagecodecs", (__name__, decode_jpeg.__name__))
        return decoder
    try:
        return get_decoder(syntax)
    except NotImplementedError:
        raise RampError(f"is encoded as {syntax.name}, which cannot be decoded. Export it uncompressed.") from None


def is_available(syntax: str) -> bool:
    """pydicom asks this of a plugin."""
    return syntax in (*_JPEG, *_JPEG_2000, *uid.JPEGLSTransferSyntaxes)


def decode_jpeg(encoded: bytes, runner: Any) -> bytes:
    """A frame's samples as they are stored: pydicom turns YCbCr into RGB itself."""
    if runner.transfer_syntax in _JPEG_2000:
        pixels = imagecodecs.jpeg2k_decode(encoded)
    elif runner.transfer_syntax in _JPEG:
        unconverted = "YCbCr" if runner.samples_per_pixel == 3 else None
        pixels = imagecodecs.jpeg_decode(encoded, colorspace=unconverted, outcolorspace=unconverted)
    else:
        pixels = imagecodecs.jpegls_decode(encoded)
    runner.set_option("planar_configuration", 0)
    return bytes(np.ascontiguousarray(pixels, f"<u{runner.bits_allocated // 8}").tobytes())
