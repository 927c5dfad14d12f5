"""The cfg keys that the importer does not implement, and when they can be ignored safely."""

from maskrt.export.importers.darknet.cfg import Section

_COMMON_IGNORED_KEYS = """clip onlyforward dont_update burnin_update stopbackward train_only_bn
    learning_rate stream wait_stream"""

# These affect only training, display or Darknet's own NMS, not the network's outputs.
_IGNORED_KEYS = {
    "net": """batch subdivisions max_batches learning_rate learning_rate_min momentum decay policy
        steps scales seq_scales step scale gamma power burn_in sgdr_cycle sgdr_mult adam B1 B2 eps
        angle aspect saturation exposure hue flip blur gaussian_noise mixup cutmix mosaic
        mosaic_bound max_crop min_crop min_ratio max_ratio resize_step label_smooth_eps ema_alpha
        loss_scale dynamic_minibatch optimized_memory workspace_size_limit_MB use_cuda_graph
        try_fix_nan weights_reject_freq equidistant_point badlabels_rejection_percentage
        num_sigmas_reject_badlabels adversarial_lr attention max_chart_loss show_receptive_field
        track augment_speed sequential_subdivisions init_sequential_subdivisions contrastive
        contrastive_jit_flip contrastive_color unsupervised inputs""",
    "convolutional": "assisted_excitation grad_centr reverse dot angle",
    "dropout": "probability dropblock dropblock_size_rel dropblock_size_abs",
    "yolo": """jitter resize random ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss
        iou_normalizer cls_normalizer obj_normalizer delta_normalizer uc_normalizer max max_delta
        focal_loss label_smooth_eps objectness_smooth counters_per_class show_details map thresh
        nms_kind beta_nms nms_threshold track_history_size sim_thresh dets_for_track dets_for_show
        track_ciou_norm""",
}

# Unimplemented features, with the value that disables each.
_UNSUPPORTED_FLAGS = """antialiasing binary xnor bin_output sway rotate stretch stretch_sway flipped
    coordconv maxpool_depth maxpool_zero_nonmax dontload dontloadscales cbn"""
_DISABLED_VALUES = dict.fromkeys(_UNSUPPORTED_FLAGS.split(), "0") | {
    "time_steps": "1",
    "out_channels": "1",
    "weights_type": "none",
    "weights_normalization": "none",
}


def reject_unread_keys(section: Section, kind: str) -> None:
    """Raise MaskrtError if `section` has an unread key that could change the network's outputs."""
    ignored_keys = f"{_COMMON_IGNORED_KEYS} {_IGNORED_KEYS.get(kind, '')}".split()
    for key in section.entries:
        if key in section.read_keys or key in ignored_keys:
            continue
        if section.get_text(key) == _DISABLED_VALUES.get(key):
            continue
        raise section.make_error(
            f"`{key}={section.get_text(key)}` in [{section.kind}] is not supported, and "
            "ignoring it could change the result; check its spelling, or use a cfg without it",
            key,
        )
