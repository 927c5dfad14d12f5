import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from maskrt import MaskrtError
from maskrt.export.importers.darknet import import_darknet
from maskrt.runtime.box_masks import BoxPrompts
from maskrt.runtime.bundle import Bundle
from support.darknet import write_darknet
from support.discs import save_annotations, write_dataset
from support.networks import make_red_box_image

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from maskrt.training.sam import SamLabeller

PROMPTS = BoxPrompts(
    make_red_box_image(96, 128, (10, 20, 50, 60)), np.float32([[10, 20, 50, 60]] * 2), np.zeros(2)
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fit_labels_annotated_boxes_with_sam_in_every_canvas_tile(run_cli, tmp_path):
    (image_directory := tmp_path / "images").mkdir()
    content = write_dataset(image_directory, 4)
    expected = COCO(image_directory / "set.json")
    for annotation in content["annotations"]:
        del annotation["segmentation"]
    import_darknet(**write_darknet(tmp_path)).write(tmp_path / "boxes")
    options = "--views", 1, "--epochs", 1, "--dictionary", "dct", "--head", "cell"
    options += "--sam", "facebook/sam2.1-hiera-tiny", "-o", tmp_path / "out"
    data = "--images", image_directory, "--annotations", save_annotations(image_directory, content)
    assert "Model-labelled" in run_cli("fit", tmp_path / "boxes", *data, *options)
    origin = Bundle.read(tmp_path / "out").manifest.origins[-1]
    assert "model-labelled by sam2.1-hiera-tiny" in origin.source

    actual = COCO(tmp_path / "out.labels/masks.json")
    for key, annotation in expected.anns.items():
        true_mask, mask = expected.annToMask(annotation), actual.annToMask(actual.anns[key])
        assert (true_mask & mask).sum() / (true_mask | mask).sum() > 0.85
        assert actual.anns[key]["category_id"] == annotation["category_id"]
    assert Image.open(tmp_path / "out.labels/masks.jpg").width == 8 * 240


def make_small_sam(model_class, config_class):
    vision = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1, "mlp_dim": 16}
    torch.manual_seed(0)
    config = config_class(
        vision_config=vision | {"image_size": 128, "global_attn_indexes": [1]},
        prompt_encoder_config={"image_size": 128},
        mask_decoder_config={"vit_dim": 16},
    )
    return model_class(config)


def test_label_runs_sam_from_a_directory(run_cli, tmp_path):
    make_small_sam(transformers.SamModel, transformers.SamConfig).save_pretrained(tmp_path / "sam")
    write_dataset(tmp_path, 1)
    data = "--images", tmp_path, "--annotations", tmp_path / "set.json", "--replace-masks"
    output = run_cli("label", *data, "--sam", tmp_path / "sam", "-o", tmp_path / "out.json")
    annotations = COCO(tmp_path / "out.json").anns.values()
    assert "IoU of sam" in output and [a["model_labelled"] for a in annotations] == [True] * 2


def test_sam_hq_masks_stay_near_their_boxes(tmp_path):
    make_small_sam(transformers.SamHQModel, transformers.SamHQConfig).save_pretrained(tmp_path)
    ((masks, predicted_ious),) = SamLabeller(str(tmp_path), 2)([PROMPTS])
    assert masks.dense().shape == (2, 96, 128) and not masks.dense()[..., 55:].any()
    assert ((predicted_ious >= 0) & (predicted_ious <= 1)).all()


def test_directory_without_a_sam_raises_error(tmp_path):
    with pytest.raises(MaskrtError, match="as a SAM"):
        SamLabeller(str(tmp_path))([PROMPTS])
