"""timm's ImageNet networks, cut into a stem and four stages."""

from collections.abc import Callable, Iterable

import timm
from torch import Tensor, nn

from edgesod.models.layers import resize


class Backbone(nn.Module):
    """Gives five maps: the stem's, then each stage's. `channels` are their widths."""

    def __init__(self, stem: nn.Module, stages: Iterable[nn.Module], channels: tuple[int, ...]) -> None:
        super().__init__()
        self.stem, self.stages, self.channels = stem, nn.ModuleList(stages), channels

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps


#: Takes whether to download ImageNet weights.
MakeBackbone = Callable[[bool], Backbone]


def _run(body: nn.Module, *names: str) -> nn.Sequential:
    return nn.Sequential(*map(body.get_submodule, names))


def mobilenet(pretrained: bool) -> Backbone:
    """MobileNetV4-small at strides 2 to 32: only convolutions, ReLUs and sums, which all have integer kernels."""
    body = timm.create_model("mobilenetv4_conv_small.e2400_r224_in1k", pretrained=pretrained)
    stages = (body.get_submodule(f"blocks.{i}") for i in range(4))
    return Backbone(_run(body, "conv_stem", "bn1"), stages, (32, 32, 64, 96, 128))


def _residual(name: str) -> MakeBackbone:
    def make(pretrained: bool) -> Backbone:
        body = timm.create_model(name, pretrained=pretrained)
        stages = [_run(body, "maxpool", "layer1"), *(body.get_submodule(f"layer{i}") for i in (2, 3, 4))]
        return Backbone(_run(body, "conv1", "bn1", "act1"), stages, (64, 256, 512, 1024, 2048))

    return make


resnet50 = _residual("resnet50.a1_in1k")
resnext50 = _residual("resnext50_32x4d.a1h_in1k")
res2net50 = _residual("res2net50_26w_4s.in1k")


def vgg16(pretrained: bool) -> Backbone:
    """VGG16 with batch normalisation. Each block but the last ends with its pooling: strides 2, 4, 8, 16, 16."""
    layers = list(timm.create_model("vgg16_bn.tv_in1k", pretrained=pretrained).get_submodule("features").children())
    stem, *stages = (nn.Sequential(*layers[a:b]) for a, b in ((0, 7), (7, 14), (14, 24), (24, 34), (34, 43)))
    return Backbone(stem, stages, (64, 128, 256, 512, 512))


def pvtv2(pretrained: bool) -> Backbone:
    """PVTv2-B4 at strides 4 to 32. Its stem gives tokens, which are no use as a map."""
    body = timm.create_model("pvt_v2_b4.in1k", pretrained=pretrained)
    return Backbone(body.get_submodule("patch_embed"), body.get_submodule("stages").children(), (64, 64, 128, 320, 512))


class Swin(nn.Module):
    """Swin-B on the image at twice its size, so that its four maps come at strides 2 to 16."""

    channels = (128, 256, 512, 1024)

    def __init__(self, input_size: tuple[int, int], pretrained: bool) -> None:
        super().__init__()
        self.body = timm.create_model(
            "swin_base_patch4_window12_384.ms_in22k",
            pretrained=pretrained,
            features_only=True,
            img_size=(2 * input_size[0], 2 * input_size[1]),
            always_partition=True,  # else a small input shrinks the windows, and with them the weights
            drop_path_rate=0.3,
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        return [t.permute(0, 3, 1, 2) for t in self.body(resize(x, [2 * side for side in x.shape[2:]]))]
