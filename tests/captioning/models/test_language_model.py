"""A Hugging Face language model as the decoder, and all that must not take a token for a word."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import captioning
from captioning import Captioner, train_captioner
from captioning.config import CrossEntropyConfig, SearchConfig
from captioning.config.stages import RewardConfig
from captioning.data.batch import Captions, collate_captions
from captioning.data.vocabulary import END, PAD, START, UNK, Pieces, Vocabulary
from captioning.decoding import decode, stepper_for
from captioning.decoding.constraints import constrain
from captioning.training import contract, train
from captioning.training.cross_entropy import CrossEntropy
from captioning.training.reward import Reward
from captioning.training.self_critical import policy_losses
from relgraph import InputError, RegionStore
from relgraph.regions import pretrained
from relgraph.runs.folder import Run
from relgraph.runs.tensors import load_tensors
from relgraph.training.trainer import loss

pytestmark = pytest.mark.slow


@pytest.fixture
def lm(build, tiny_lms):
    def make(name="gpt2", lora=2, **changes):
        own = {"lm": {"pretrained": str(tiny_lms / name), "lora": lora}}
        return build(decoder="lm", decoders=own, **changes)

    return make


@pytest.fixture(scope="module")
def pieces(tiny_lms):
    return Pieces(hf.AutoTokenizer.from_pretrained(tiny_lms / "gpt2"))


@pytest.mark.parametrize(
    "variant",
    [{}, {"lora": 0, "grounding": True}, {"name": "llama", "encoder": "sgae", "duplex": {}}],
    ids=["lora", "frozen", "llama"],
)
@pytest.mark.parametrize("check", contract.CHECKS)
def test_the_contract(lm, variant, check):
    check(lm(**variant))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_it_equals_the_stock_model_on_each_caption_alone(lm, name, tiny_lms, batch, captions):
    model, stock = lm(name, lora=0), hf.AutoModelForCausalLM.from_pretrained(tiny_lms / name).eval()
    decoder, output = model.decoder, model(batch)
    rows, wanted = torch.cat(list(output.memory.branches.values()), -1), []
    for image, own in enumerate(captions):
        prefix = decoder.project(rows[image, output.memory.mask[image]]) * decoder.scale
        for tokens in own:
            ids = torch.tensor([decoder.pieces.ids[token - 4] for token in tokens[:-1]]).long()
            words = decoder.embedding.weight[[START]], stock.get_input_embeddings()(ids)
            x = torch.cat([decoder.first[None], prefix, *words])
            wanted.append(
                stock(inputs_embeds=x[None]).logits[0, -len(tokens) :, decoder.pieces.ids]
            )
    found = (output.logits - decoder.output.bias)[:, 4:]
    torch.testing.assert_close(found.log_softmax(-1), torch.cat(wanted).log_softmax(-1))


SCALED = {
    "granite": {"logits_scaling": 8.0, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.0625},
    "gemma2": {"final_logit_softcapping": 1.5, "attn_logit_softcapping": 0.1, "head_dim": 8},
}


@pytest.fixture
def with_llamas_tokenizer(tiny_lms, tmp_path):
    def save(kind, **settings):
        folder = shutil.copytree(tiny_lms / "llama", tmp_path / kind)
        llama = hf.AutoConfig.from_pretrained(folder).to_dict()
        sizes = ["vocab_size", "hidden_size", "intermediate_size", "initializer_range"]
        sizes += ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
        config = hf.AutoConfig.for_model(kind, **{key: llama[key] for key in sizes} | settings)
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return folder

    return save


@pytest.mark.parametrize("kind", SCALED)
def test_logits_are_scaled_and_capped_as_the_model_does(lm, with_llamas_tokenizer, batch, kind):
    folder = with_llamas_tokenizer(kind, **SCALED[kind])
    model = lm(folder, lora=0)
    stock = hf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    decoder, output = model.decoder, model(batch)
    rows = torch.cat(list(output.memory.branches.values()), -1)[0, output.memory.mask[0]]
    tokens = torch.tensor([START, 9, 5, 7])
    x = [decoder.first[None], decoder.project(rows) * decoder.scale]
    x += [decoder.embedding.weight[[START]]]
    x += [stock.get_input_embeddings()(torch.tensor(decoder.pieces.ids)[tokens[1:] - 4])]
    wanted = stock(inputs_embeds=torch.cat(x)[None]).logits[0, -4:, decoder.pieces.ids]
    wanted = (wanted + decoder.output.bias[4:]).log_softmax(-1)
    torch.testing.assert_close(output.logits[0, 4:].log_softmax(-1), wanted[0])
    with torch.no_grad():
        stepper = stepper_for(model, batch.scenes, SearchConfig())
        steps = [stepper.step(token.expand(len(batch.scenes), 1))[0, 0, 4:] for token in tokens]
    torch.testing.assert_close(torch.stack(steps).log_softmax(-1), wanted)


@pytest.mark.parametrize("check", contract.CHECKS)
def test_the_contract_with_a_cap(lm, with_llamas_tokenizer, check):
    check(lm(with_llamas_tokenizer("gemma2", head_dim=8)))


@pytest.mark.parametrize("kind", ["granite", "gemma2"])
def test_weights_that_learnt_without_a_scale_or_cap_stay_so(lm, with_llamas_tokenizer, kind):
    folder = with_llamas_tokenizer(kind, **SCALED[kind])
    old, again = lm(folder).decoder, lm(folder).decoder
    weights = {k: v for k, v in old.state_dict().items() if k not in ("logit_scale", "soft_cap")}
    old.load_state_dict(weights)
    again.load_state_dict(old.state_dict())
    hidden = torch.randn(3, 16)
    torch.testing.assert_close(again.logits(hidden), old.output(hidden))


def test_a_head_of_several_layers_is_refused(lm, with_llamas_tokenizer):
    with pytest.raises(InputError, match="logits are one linear layer"):
        lm(with_llamas_tokenizer("bert", is_decoder=True))


def test_a_step_never_waits_for_the_device(lm, batch):
    model = lm().to("meta").train()
    xe = CrossEntropy(model, CrossEntropyConfig(), SearchConfig())
    loss(xe(batch.to(torch.device("meta")))).backward()
    assert model.decoder.first.grad.is_meta


@given(st.lists(st.text("adog'3.5é狗", min_size=1, max_size=3), max_size=5))
def test_any_words_can_be_spelt_and_are_counted(pieces, words):
    tokens = pieces.encode(words, 20)
    assert pieces.spell(tokens) == words and UNK not in tokens and tokens[-1] == END
    assert pieces.spelling(torch.device("cpu")).words(torch.tensor(tokens)) == len(words)


def test_captions_are_cut_between_words_and_have_no_capitals(pieces):
    assert len(tokens := pieces.encode(["a", "zebra", "runs"], 2)) > 3
    assert pieces.spell(tokens) == ["a", "zebra"] and END not in tokens
    assert not {"A", "\n", "<|endoftext|>"} & set(pieces.texts)


def test_the_reward_is_that_of_the_words(pieces):
    references = [["a red dog runs", "a dog"], ["the doghouse is red"], ["a zebra"]]
    said = [["a red dog", "a zoo yak zoo"], ["the dog house is red", "the doghouse"]]
    examples = [
        SimpleNamespace(words=lambda own=own: [t.split() for t in own]) for own in references
    ]

    def reward(vocabulary):
        corpus = SimpleNamespace(examples=examples, vocabulary=vocabulary)
        tokens = [[vocabulary.encode(text.split(), 9) for text in own] for own in said]
        return Reward(corpus, RewardConfig(bleu=1))(
            torch.arange(2), collate_captions(tokens).padded
        )

    words = Vocabulary.build((text.split() for own in references + said for text in own), 1)
    torch.testing.assert_close(reward(pieces), reward(words))
    assert len(reward(pieces).unique()) == 4


def test_the_policy_that_learns_is_the_one_that_drew_the_samples(lm, batch, monkeypatch):
    model, search, drawn = lm(), SearchConfig("sample", max_words=2, temperature=0.8), []

    def watched(*arguments):
        drawn.append(constrain(*arguments))
        return drawn[-1]

    monkeypatch.setattr("captioning.decoding.search.constrain", watched)
    model.decoder.output.bias.data[model.decoder.spelling.closes] += 4
    tokens = decode([(model, batch.scenes)], search).tokens[..., :-1]
    batch.captions = sampled = Captions.from_padded(tokens)
    assert (model.decoder.spelling.words(tokens) == 2).any()
    losses = policy_losses(model(batch).logits, sampled, search, model.decoder.spelling)
    log_probs = (torch.stack(drawn, 2) / 0.8).log_softmax(-1).gather(-1, sampled.padded[..., None])
    torch.testing.assert_close(-losses, log_probs[..., 0][sampled.padded != PAD])


def test_grounding_favours_the_first_piece_of_a_word(lm, build, batch):
    model, plain = lm(grounding=True), build(grounding=True)
    plain.encoder.load_state_dict(model.encoder.state_dict())
    found, by_word = (own.encode(batch.scenes).matches for own in (model, plain))
    wanted, words = {}, Vocabulary(["brown", "person", "horse", *contract.NAMES.predicates])
    for word, number in words.numbers.items():
        first, *_ = model.decoder.pieces.tokens([word])
        wanted[first] = by_word[..., number].maximum(wanted.get(first, by_word[..., number]))
    assert 1 < len(wanted) < len(words.words)
    for token in range(4, found.size(-1)):
        torch.testing.assert_close(found[..., token], wanted.get(token, 0 * found[..., 0]))


def test_what_cannot_work_is_refused(lm, tiny_lms, random_graph, monkeypatch):
    with pytest.raises(InputError, match="steering copies whole words"):
        lm(steering=True)
    with pytest.raises(InputError, match="cannot load this model"):
        lm(".")
    with pytest.raises(InputError, match="128 positions"):
        decode([(model := lm(), model.collate([random_graph(130)]))], SearchConfig())
    shutil.copytree(tiny_lms / "gpt2", tiny_lms / "bloom")
    bloom = hf.BloomConfig(vocab_size=270, hidden_size=8, n_layer=1, n_head=1)
    hf.BloomForCausalLM(bloom).save_pretrained(tiny_lms / "bloom")
    with pytest.raises(InputError, match="position_ids"):
        lm("bloom")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="pip install peft"):
        lm()
    assert lm(lora=0).decoder.pieces


def test_a_hub_model_is_pinned_and_a_resumed_run_keeps_its_commit(
    tiny_lms, tmp_path, monkeypatch, caplog
):
    asked, load = [], pretrained.load_pretrained

    def from_folder(auto_class, name, revision, reader):
        asked.append((name, revision))
        return load(auto_class, str(tiny_lms / "gpt2"), None, reader)

    monkeypatch.setattr(pretrained, "load_pretrained", from_folder)
    monkeypatch.setattr(pretrained, "model_config", lambda *_: None)
    monkeypatch.setattr(train, "WORD_PIECES", 1)
    settings = {"data": [{"synthetic": 9}], "xe.epochs": 1, "text.max_words": 6}
    for commit in ("first", "second"):
        monkeypatch.setattr(pretrained, "cached_revision", lambda _, commit=commit: commit)
        train_captioner("synthetic", tmp_path, settings=settings | {"model.decoder": "lm"})
    assert asked == [("distilbert/distilgpt2", "first")] * 2
    assert "take over 6 of the language model's tokens" in caplog.text


def test_a_run_stores_what_was_trained_and_names_the_rest(tiny_lms, tmp_path, monkeypatch):
    shutil.copytree(tiny_lms / "gpt2", tmp_path / "gpt2")
    monkeypatch.chdir(tmp_path)
    settings = {"data": [{"synthetic": 40}], "xe.epochs": 1, "scst.epochs": 1, "text.max_words": 6}
    settings |= {"model.decoder": "lm", "model.decoders.lm.pretrained": "gpt2"}
    train_captioner("synthetic", "run", settings=settings)
    captioner, scene = Captioner.load("run"), RegionStore("run/stores/0")[0]
    trained = {n for n, p in captioner.network.decoder.named_parameters() if p.requires_grad}
    assert any("lora" in name for name in trained)
    for file in (run := Run("run", "captioning")).weights, run.checkpoint:
        assert {n.partition("decoder.")[2] for n in load_tensors(file)} == trained | {""}
    assert str(tmp_path / "gpt2") in run.config.read_text()

    caption = captioner.caption(scene, require=["zebra crossing"])
    assert " zebra crossing " in f" {caption} " and len(caption.split()) <= 8
    with pytest.raises(InputError, match="room for 32; raise"):
        captioner.caption(scene, require=["велосипедист перепрыгивает"])
    train_captioner(
        "run", "tuned", settings={"init": "run", "scst.epochs": 0, "xe.new_words_lr": 1}
    )
    assert json.loads((tmp_path / "tuned/before.json").read_text())["CIDEr"]

    captioning.export("run", "export")
    shutil.rmtree("gpt2")
    assert Captioner.load("export").caption(scene, require=["zebra crossing"]) == caption
    with pytest.raises(InputError, match="gpt2: cannot load"):
        Captioner.load("run")


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_neo"])
def test_a_window_that_holds_one_caption_holds_any_number(
    lm, with_llamas_tokenizer, random_graph, kind
):
    settings = {"sliding_window": 64, "head_dim": 8}
    if kind == "gpt_neo":
        settings = {"window_size": 64, "num_layers": 2, "attention_types": [[["local"], 2]]}
    folder = with_llamas_tokenizer(kind, **settings)
    model = lm(folder, lora=0)
    stock = hf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    decoder, scenes, beams = model.decoder, model.collate([random_graph(3)]), 20
    tokens = torch.tensor([START, 9, 5, 7, 8, 6])
    with torch.no_grad():
        rows = torch.cat(list(model.encode(scenes).branches.values()), -1)[0]
        x = [decoder.first[None], decoder.project(rows) * decoder.scale, decoder.embedding(tokens)]
        wanted = stock.base_model(inputs_embeds=torch.cat(x)[None]).last_hidden_state[0, -1]
        state = decoder.start(model.encode(scenes))
        state = state.select(torch.zeros(beams, dtype=torch.long))
        for token in tokens:
            hidden, state = decoder.step(token.expand(1, beams), state)
    torch.testing.assert_close(hidden[0, 0], wanted, atol=1e-4, rtol=1e-4)
