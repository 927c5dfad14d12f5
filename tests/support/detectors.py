"""Small seeded detectors in each output layout, with their own decoding as the reference."""

import importlib
import os
import sys
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

SIZE = 96, 128
BOX_SCALE = torch.tensor([128.0, 96, 128, 96])
MEAN, STD = (
    torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
)


def import_torchvision(name):
    """Import a torchvision module. Only its Python code runs, so native operators are stubbed."""
    if directory := os.environ.get("MASKRT_TORCHVISION"):
        if directory not in sys.path:
            sys.path.append(directory)
            for op in ("nms", "qnms"):
                schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
                torch.library.define(f"torchvision::{op}", schema)
        return importlib.import_module(f"torchvision.{name}")
    return pytest.importorskip(f"torchvision.{name}")


def make_conv_block(in_channels, out_channels, stride=1):
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.SiLU())


def convert_to_xyxy(boxes):
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


class Yolo(nn.Module):
    """A backbone and a two-way neck, with a head at strides 8 and 16."""

    def __init__(self, layout, classes=2):
        super().__init__()
        self.layout = layout
        self.anchor_count = 3 if layout == "yolov5" else 1
        self.field_count = classes + (5 if layout == "yolov5" else 4)
        self.to4 = nn.Sequential(make_conv_block(3, 8, 2), make_conv_block(8, 12, 2))
        self.to8 = make_conv_block(12, 16, 2)
        self.to16 = make_conv_block(16, 24, 2)
        self.up = make_conv_block(40, 20)
        self.down = make_conv_block(20, 24, 2)
        self.heads = nn.ModuleList(
            nn.Conv2d(channels, self.anchor_count * self.field_count, 1) for channels in (20, 24)
        )

    def predict_rows(self, x):
        stride8 = self.to8(self.to4(x))
        stride16 = self.to16(stride8)
        fine = self.up(
            torch.cat([stride8, nn.functional.interpolate(stride16, scale_factor=2.0)], 1)
        )
        levels = []
        for head, maps, stride in zip(
            self.heads, (fine, stride16 + self.down(fine)), (8, 16), strict=True
        ):
            cells = np.indices(np.array(SIZE) // stride)[[1, 0]].reshape(2, -1).T
            rows = head(maps).sigmoid().reshape(-1, self.anchor_count, self.field_count, len(cells))
            rows = rows.transpose(2, 3)
            centres = (rows[..., :2] + torch.tensor(cells).float()) * stride
            levels.append(
                torch.cat([centres, rows[..., 2:4] * 4 * stride, rows[..., 4:]], 3).flatten(1, 2)
            )
        return torch.cat(levels, 1)

    def forward(self, x):
        rows = self.predict_rows(x)
        if self.layout in ("yolo26", "rtdetr"):
            scores, classes = rows[..., 4:].max(2, keepdim=True)
            top_indices = scores.topk(30, dim=1).indices.expand(-1, -1, 6)
            boxes = (
                convert_to_xyxy(rows[..., :4])
                if self.layout == "yolo26"
                else rows[..., :4] / BOX_SCALE
            )
            return torch.cat([boxes, scores, classes.float()], 2).gather(1, top_indices)
        if self.layout == "xyxy":
            return convert_to_xyxy(rows[..., :4]), rows[..., 4:]
        return rows.transpose(1, 2) if self.layout == "yolov8" else rows

    def compute_expected(self, x):
        if self.layout in ("yolo26", "rtdetr"):
            rows = self(x)
            boxes = (
                rows[..., :4]
                if self.layout == "yolo26"
                else convert_to_xyxy(rows[..., :4] * BOX_SCALE)
            )
            return boxes, nn.functional.one_hot(rows[..., 5].long(), 2) * rows[..., 4:5]
        rows = self.predict_rows(x)
        scores = rows[..., 5:] * rows[..., 4:5] if self.layout == "yolov5" else rows[..., 4:]
        return convert_to_xyxy(rows[..., :4]), scores


class Detr(nn.Module):
    """Hugging Face's DETR, with its inputs, outputs and reference decoding."""

    def __init__(self):
        super().__init__()
        import transformers

        backbone = transformers.ResNetConfig(
            embedding_size=8,
            hidden_sizes=[8, 16, 24, 32],
            depths=[1] * 4,
            layer_type="basic",
            out_features=["stage4"],
        )
        widths = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
        self.net = transformers.DetrForObjectDetection(
            transformers.DetrConfig(
                backbone_config=backbone,
                encoder_layers=1,
                decoder_layers=1,
                num_queries=12,
                num_labels=2,
                init_std=0.3,
                attn_implementation="eager",
                **widths,
            )
        )
        self.net.class_labels_classifier.bias.data[-1] += (
            6  # like a trained model, predict background
        )

    def forward(self, pixel_values, pixel_mask):
        outputs = self.net(pixel_values, pixel_mask)
        return outputs.logits, outputs.pred_boxes

    def compute_expected(self, x):
        logits, boxes = self((x - MEAN) / STD, torch.ones(len(x), *SIZE, dtype=torch.long))
        return convert_to_xyxy(boxes) * BOX_SCALE, logits.softmax(2)[..., :-1]


class Fcos(nn.Module):
    """torchvision's FCOS on a narrow ResNet, exported as docs/detectors.md describes."""

    def __init__(self):
        super().__init__()
        detection, resnet = (
            import_torchvision(f"models.{name}") for name in ("detection", "resnet")
        )
        levels = import_torchvision("ops.feature_pyramid_network").LastLevelP6P7(64, 64)
        layers = {"layer2": "0", "layer3": "1", "layer4": "2"}
        backbone = detection.backbone_utils.BackboneWithFPN(
            resnet.ResNet(resnet.BasicBlock, [1] * 4), layers, [128, 256, 512], 64, levels
        )
        self.net = detection.FCOS(backbone, 2, head=detection.fcos.FCOSHead(64, 1, 2, num_convs=1))
        self.net.head.regression_head.bbox_reg.bias.data += 1

    def forward(self, images):
        outputs = self.net.head(list(self.net.backbone(images).values()))
        return outputs["bbox_regression"], outputs["cls_logits"], outputs["bbox_ctrness"]

    def compute_expected(self, x):
        x = (x - MEAN) / STD
        distances, logits, centreness = self(x)
        images = import_torchvision("models.detection.image_list").ImageList(x, [SIZE] * len(x))
        anchors = self.net.anchor_generator(images, list(self.net.backbone(x).values()))
        boxes = self.net.box_coder.decode(distances, torch.stack(anchors))
        return boxes, (logits.sigmoid() * centreness.sigmoid()).sqrt()


def write_detector(path, layout, opset=17, names=None, **options):
    """Export a seeded detector to `path`, and return its PyTorch module."""
    torch.manual_seed(0)
    net = {"detr": Detr, "fcos": Fcos}.get(layout, lambda: Yolo(layout, **options))().eval()
    inputs = {"images": torch.rand(2, 3, *SIZE)}
    if layout == "detr":
        inputs["pixel_mask"] = torch.ones(2, *SIZE, dtype=torch.long)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            net,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            opset_version=opset,
            dynamic_axes={name: {0: "n"} for name in inputs},
            dynamo=False,
        )
    if names:
        model = onnx.load(path)
        onnx.helper.set_model_props(model, {"names": str(dict(enumerate(names)))})
        onnx.save(model, path)
    return net
