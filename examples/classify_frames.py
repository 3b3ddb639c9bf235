"""Stream camera-style frames through InputTensor and a pretrained ResNet-18 to batch_argmax.

    python -m examples.classify_frames

The frames are photographs that scikit-image ships, laid out as OpenGL or a camera would deliver
them: BGRA bytes, bottom row first, with padding after each row. The weights come from
huggingface.co.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import skimage
import timm
import torch
from torch import Tensor, nn

import tritonops

MODEL = "hf_hub:timm/resnet18.a1_in1k"
PHOTOGRAPHS = ("chelsea", "coffee", "rocket", "astronaut", "hubble_deep_field", "colorwheel")
SIZE, PITCH = 224, 1024  # pixels along a side, and bytes from one row to the next
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load_photograph(name: str) -> np.ndarray:
    """The middle square, as (SIZE, SIZE, 3) RGB bytes."""
    image = getattr(skimage.data, name)()
    side = min(image.shape[:2])
    top, left = ((extent - side) // 2 for extent in image.shape[:2])
    square = image[top : top + side, left : left + side]
    return skimage.img_as_ubyte(skimage.transform.resize(square, (SIZE, SIZE)))


def camera(photographs: list[np.ndarray], device: torch.device) -> Iterator[Tensor]:
    """Stands for the producer: yields the raw bytes of each frame, in the device's memory."""
    for photograph in photographs:
        raw = np.full((SIZE, PITCH // 4, 4), 255, np.uint8)
        raw[::-1, :SIZE, :3] = photograph[..., ::-1]
        yield torch.from_numpy(raw).flatten().to(device)


def classify_frames(network: nn.Module, frames: list[Tensor]) -> Tensor:
    convert = tritonops.Convert(
        next(network.parameters()).dtype,
        scale=1 / 255,
        mean=MEAN,
        std=STD,
        layout="HWC",
        channels=(2, 1, 0),
        flip_rows=True,
    )
    model = nn.Sequential(tritonops.nn.InputTensor(3, convert), network)
    views = [tritonops.map_buffer(raw, (SIZE, SIZE, 4), strides=(PITCH, 4, 1)) for raw in frames]
    return tritonops.batch_argmax(model(views))


def classify_ordinarily(network: nn.Module, photographs: list[np.ndarray]) -> Tensor:
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    images = [(torch.from_numpy(p).permute(2, 0, 1) / 255 - mean) / std for p in photographs]
    return network(torch.stack(images).to(next(network.parameters()))).argmax(1)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args().device)
    print(f"Backend: {tritonops.describe_backend(device)}")
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    network = timm.create_model(MODEL, pretrained=True).eval().to(device, dtype)
    photographs = [load_photograph(name) for name in PHOTOGRAPHS]

    stream = camera(photographs, device)
    batches = zip(stream, stream, stream)  # three frames at a time
    ours = tritonops.concat([classify_frames(network, list(frames)) for frames in batches])
    ordinary = classify_ordinarily(network, photographs)
    names = timm.data.ImageNetInfo()
    for photograph, index in zip(PHOTOGRAPHS, ours.tolist()):
        print(f"{photograph:>18}: {names.index_to_description(index)}")
    if not ours.equal(ordinary):
        raise SystemExit(f"Ordinary preprocessing gives {ordinary.tolist()}, not {ours.tolist()}")
    print("Ordinary torch preprocessing gives the same classes.")


if __name__ == "__main__":
    main()
