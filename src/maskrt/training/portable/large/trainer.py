"""Trains a decoder of the large portable head on cached examples."""

import numpy as np
import torch
from torch import Tensor

from maskrt.training.cache import STEPS_PER_UNIT
from maskrt.training.muon import select_matrices
from maskrt.training.portable.large.examples import SALIENT_STYLE
from maskrt.training.portable.large.network import Decoder, Features
from maskrt.training.portable.trainer import compute_crop_loss
from maskrt.training.training_loop import run_training_loop

_BATCH_SIZE = 32
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.1
_CLASS_DROPOUT = 0.3
_SALIENT_FRACTION = 0.2


def load_features(examples: np.ndarray, indices: np.ndarray) -> Features:
    features = Features(
        *(torch.from_numpy(examples[name][indices]).float() for name in Features._fields)
    )
    features.patches.div_(STEPS_PER_UNIT)
    return features


def compute_sampling_probabilities(examples: np.ndarray) -> np.ndarray:
    """Among the objects that have a class, rare classes and large objects are more probable."""
    class_indices, is_salient = examples["class_index"], examples["style"] == SALIENT_STYLE
    weights = np.bincount(class_indices)[class_indices] ** -0.35
    weights *= (examples["size"] / 40).clip(0.3, 1) * ~is_salient
    weights *= (1 - _SALIENT_FRACTION) / weights.sum()
    return weights + is_salient * _SALIENT_FRACTION / is_salient.sum()


def train_decoder(examples: np.ndarray, step_count: int, rng: np.random.Generator) -> Decoder:
    decoder = Decoder()
    probabilities = compute_sampling_probabilities(examples)

    def compute_batch_loss() -> Tensor:
        indices = rng.choice(len(probabilities), _BATCH_SIZE, p=probabilities)
        features = load_features(examples, indices)
        # The frozen features are fixed, but the decoder's own view of the pixels can vary.
        gains = 0.7 + 0.6 * torch.rand(_BATCH_SIZE, 1, 1, 1)
        features = features._replace(crops=features.crops[..., torch.randperm(3)] * gains)
        class_indices, styles, targets = (
            torch.from_numpy(examples[name][indices]) for name in ("class_index", "style", "target")
        )
        class_indices = class_indices * (torch.rand(_BATCH_SIZE) > _CLASS_DROPOUT)
        return compute_crop_loss(decoder(features, class_indices, styles), targets / 255)

    matrices = select_matrices(
        parameter
        for name, parameter in decoder.named_parameters()
        if "embedding" not in name and "convolve" not in name
    )
    run_training_loop(
        decoder,
        compute_batch_loss,
        step_count,
        _LEARNING_RATE,
        _WEIGHT_DECAY,
        muon_parameters=matrices,
    )
    return decoder
