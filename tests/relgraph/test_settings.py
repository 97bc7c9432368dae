import pytest

from captioning.config import CaptionConfig
from relgraph import InputError
from relgraph.settings import load_config


def load(tmp_path, text, *flags):
    (tmp_path / "c.yaml").write_bytes(text.encode())
    return load_config(CaptionConfig, tmp_path / "c.yaml", flags)


def test_flags_win_over_the_file_and_the_file_over_defaults(tmp_path):
    text = "\ufeffxe:\r\n  lr: 2e-4\r\n  epochs: 3\r\ndata: [{synthetic: 5}]"
    config = load(tmp_path, text, "--xe.epochs=7", "--model.cells=false")
    assert (config.xe.lr, config.xe.epochs, config.xe.label_smoothing) == (2e-4, 7, 0.1)
    assert (config.model.cells, config.data[0].synthetic) == (False, 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("xe: {epoch: 3}", r"unknown key xe\.epoch; did you mean xe\.epochs"),
        ("data: [{caption: a}]", r"did you mean data\.captions"),
        ("xe: {epochs: many}", r"xe\.epochs.*many"),
        ("xe: {epochs: 0}", "epochs must be above 0"),
        ("xe: {lr: .nan}", "lr must be above 0"),
        ("model: {width: 30, heads: 4}", "multiple of heads"),
        ("model: big", "model must be made of"),
        ("model: {class_path: os.system}", r"unknown key model\.class_path"),
        ("task: relations", "task"),
        ("xe:\n  epochs:", r"xe\.epochs has no value"),
        ("xe: [", "not valid YAML"),
        ("just words", "key: value"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"c\.yaml.*{message}"):
        load(tmp_path, text)
