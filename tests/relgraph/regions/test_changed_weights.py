import shutil

import pytest
from safetensors.torch import load_file, save_file

import relgraph


@pytest.mark.slow
def test_a_store_is_not_continued_with_other_weights(tiny_models, write_photos, tmp_path):
    backbone = shutil.copytree(tiny_models / "siglip", tmp_path / "siglip")
    regions = {"detector": str(tiny_models / "detector"), "size": 32, "backbone": str(backbone)}
    relgraph.extract(write_photos(tmp_path / "photos", 1), tmp_path / "store", regions=regions)
    weights = load_file(tiny_models / "siglip/model.safetensors")
    save_file({key: 2 * value for key, value in weights.items()}, tmp_path / "new")
    (tmp_path / "new").replace(backbone / "model.safetensors")
    with pytest.raises(relgraph.InputError, match="backbone have changed"):
        relgraph.extract(write_photos(tmp_path / "photos", 2), tmp_path / "store")
    shutil.copy(tiny_models / "siglip/model.safetensors", backbone)
    assert len(relgraph.extract(tmp_path / "photos", tmp_path / "store")) == 2
