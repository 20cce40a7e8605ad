"""A pydicom decoder for lossless and 12-bit JPEG and JPEG-LS, on imagecodecs.

Archives store most CT this way. nnU-Net brings imagecodecs along, whereas pydicom's usual plugin is under the GPL.
"""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder

PLUGIN = "nnunet-ramp"
DECODER_DEPENDENCIES = dict.fromkeys(
    [uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes], ("imagecodecs",)
)


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def decode_frame(encoded: bytes, runner: Any) -> bytes:
    is_ls = runner.transfer_syntax in uid.JPEGLSTransferSyntaxes
    pixels = imagecodecs.jpegls_decode(encoded) if is_ls else imagecodecs.jpeg_decode(encoded)
    return bytes(pixels.astype(f"<u{runner.bits_allocated // 8}").tobytes())


for _syntax in DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin(PLUGIN, (__name__, "decode_frame"))
