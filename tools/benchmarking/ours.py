"""Our side: the step, search, reward and loader that the commands use."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from benchmarking import workload
from benchmarking.meter import Job
from benchmarking.workload import CHANNELS, MAX_WORDS, WORDS, Case
from captioning.config import CaptionConfig
from captioning.data.batch import CaptionBatch, collate_captions
from captioning.data.corpus import Corpus
from captioning.data.readers.catalogue import CaptionedImage
from captioning.data.sets import Example
from captioning.data.vocabulary import Vocabulary
from captioning.decoding import decode
from captioning.nn.kernels import Prepared, linear, prepared_weights
from captioning.nn.model import CaptionModel
from captioning.training.cross_entropy import CrossEntropy, ExtraTerms
from captioning.training.reward import Reward
from captioning.training.self_critical import SelfCritical
from relgraph.devices import autocast, choose_dtype
from relgraph.graph import EDGE, UNKNOWN, Names, make_graph
from relgraph.io.store import add_shard
from relgraph.relations.labellers import PREDICATES, SpatialLabeller
from relgraph.relations.stores import label_store
from relgraph.runs.settings import find_config, load_config
from relgraph.training.batches import Epoch, Loader
from relgraph.training.stage import Stage
from relgraph.training.trainer import Trainer, loss

CONFIGS = {
    "updown": "coco_updown",
    "aoanet": "coco_aoanet",
    "transformer": "coco_transformer",
    "visrelnet": "coco_visrelnet_transformer",
    "duplex": "coco_updown_duplex",
    "gcn_lstm": "coco_gcn_lstm",
    "m2": "coco_m2",
}
VOCABULARY = Vocabulary([f"w{word}" for word in range(1, WORDS + 1)])
STORED = 50  # different graphs; later images repeat them, with captions of their own
NO_REGION_TASKS = {f"xe.weights.{task}": 0 for task in ("mim", "mrm", "ric", "ord")}


def training(case: Case, regions: int = 36, **settings: object) -> Job:
    """Prepare a step of cross-entropy or self-critical training."""
    config = _config(case, **settings)
    corpus, network = _corpus(case, regions), _network(config)
    corpus.names = network.names
    objective: nn.Module
    if case.task == "scst":
        scorer = Reward(corpus, config.scst.reward)
        objective = SelfCritical(network, config.scst, MAX_WORDS, scorer, case.compile)
    else:
        objective = CrossEntropy(network, config.xe, config.search)
    stage = config.scst if case.task == "scst" else config.xe
    trainer = Trainer(
        Stage(case.task, stage, network, objective, len(corpus), corpus.batch, dict, "loss"),
        config.runtime,
        torch.device(case.device),
    )
    return Job(
        lambda turn: _batch(corpus, case, turn),
        lambda batch: trainer.step([(batch, True)], stage.lr),
        sum(p.numel() for p in network.parameters()),
        {"edges": len(corpus.examples[0].graph()[EDGE].predicate)},
    )


def search(case: Case) -> Job:
    config, corpus, device = _config(case), _corpus(case), torch.device(case.device)
    network, weights = _network(config).to(device).eval(), Prepared()
    corpus.names = network.names

    def run(batch: CaptionBatch) -> object:
        with autocast(device, config.runtime.precision), prepared_weights(weights):
            return decode([(network, batch.scenes.to(device))], config.search).tokens.tolist()

    parameters = sum(p.numel() for p in network.parameters())
    return Job(lambda turn: _batch(corpus, case, turn), run, parameters)


def reward(case: Case) -> Job:
    scorer = Reward(_corpus(case), CaptionConfig().scst.reward).to(case.device)

    def load(turn: int) -> Any:
        texts = [_text(workload.candidates(image)) for image in case.images(turn)]
        tokens = [[VOCABULARY.encode(words, MAX_WORDS) for words in row] for row in texts]
        drawn = collate_captions(tokens).padded
        return torch.tensor(case.images(turn), device=case.device), drawn.to(case.device)

    return Job(load, lambda batch: scorer(*batch))


def explicit_branch(case: Case) -> Job:
    """The Gated GCN and the two graph losses, forward and backward."""
    config, corpus, device = _config(case), _corpus(case), torch.device(case.device)
    config.model = replace(config.model, encoder="explicit")
    network = _network(config).to(device)
    losses = ExtraTerms(network, config.xe)

    def run(batch: CaptionBatch) -> None:
        batch = batch.to(device)
        with autocast(device, config.runtime.precision):
            terms = losses(batch, SimpleNamespace(memory=network.encode(batch.scenes), trace=None))
        loss(terms).backward()

    return Job(lambda turn: _batch(corpus, case, turn), run)


def loader(case: Case) -> Job:
    """A turn is an epoch through one worker, from its start to its last batch's arrival."""
    torch.multiprocessing.set_start_method("fork", force=True)  # as in a command's own process
    corpus, nothing = _corpus(replace(case, turns=1)), nn.Module()
    settings = replace(CaptionConfig().xe, batch_size=workload.PAPER_BATCH)
    stage = Stage("xe", settings, nothing, nothing, len(corpus), corpus.batch, dict, "loss")

    def run(epoch: Epoch) -> int:
        with closing(Loader(stage, 1, torch.device(case.device))) as batches:
            return sum(1 for _ in batches.steps(epoch, 0))

    return Job(lambda turn: Epoch(stage, 0, turn), run)


def matmul(case: Case) -> Job:
    """A product of two square matrices whose side is ``case.batch``."""
    if case.precision == "int8":
        return _int8_matmul(case.batch, case.model == "ours")
    dtype = choose_dtype(case.precision, torch.device(case.device))  # type: ignore[arg-type]
    a, b = torch.randn(2, case.batch, case.batch, device=case.device, dtype=dtype)
    product = linear if case.model == "ours" else nn.functional.linear
    return Job(lambda turn: None, lambda _: product(a, b))


def _int8_matmul(side: int, ours: bool) -> Job:
    """ONNX Runtime's: of floats by unsigned weights, as the networks have it, or uint8 by int8."""
    from onnx import TensorProto, helper, numpy_helper

    from relgraph.regions.int8 import session

    steps = torch.randint(128, (side, side))
    if ours:
        operator, domain = "DynamicQuantizeMatMul", "com.microsoft"
        x, types = torch.randn(side, side), (TensorProto.FLOAT, TensorProto.FLOAT)
        zero = torch.full((side,), 128).byte()
        weights = {"w": steps.byte(), "scale": torch.ones(side), "zero": zero}
    else:
        operator, domain = "MatMulInteger", ""
        x, types = steps.byte(), (TensorProto.UINT8, TensorProto.INT32)
        weights = {"w": steps.char()}
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *weights], ["y"], domain=domain)],
        "product",
        [helper.make_tensor_value_info("x", types[0], x.shape)],
        [helper.make_tensor_value_info("y", types[1], x.shape)],
        [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in weights.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    product = session(
        helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    )
    return Job(lambda turn: {"x": x.numpy()}, lambda inputs: product.run(None, inputs))


JOBS = {
    "xe": training,
    "scst": training,
    "beam": search,
    "sample": search,
    "reward": reward,
    "bare_xe": lambda case: training(case, 36, **NO_REGION_TASKS),
    "explicit_branch": explicit_branch,
    "100_regions": lambda case: training(case, 100),
    "loader": loader,
    "matmul": matmul,
}


def _config(case: Case, **settings: object) -> CaptionConfig:
    settings |= {
        "runtime.precision": case.precision,
        "runtime.compile": case.compile,
        "search.compile": case.compile,
        "scst.baseline": "mean",
        "scst.samples": workload.SAMPLES,
        "search.beam_size": workload.BEAM,
        "search.max_words": MAX_WORDS,
    }
    if case.task == "sample":
        settings |= {"search.method": "sample", "search.n_best": workload.SAMPLES}
    path = find_config(CONFIGS[case.model], "captioning")
    return load_config(CaptionConfig, path, settings)


def _network(config: CaptionConfig) -> CaptionModel:
    sizes = (CHANNELS, len(PREDICATES), len(VOCABULARY))
    names = Names(("",), PREDICATES, ("",)) if config.model.encoder_class.reads_names else None
    return CaptionModel(config.model, *sizes, config.region_tasks, names)


def _corpus(case: Case, regions: int = 36) -> Corpus:
    """A store in which every pair of boxes that survives pruning has an edge."""
    graphs = []
    for image in range(min(STORED, len(case.corpus))):
        x = torch.from_numpy(workload.features(image, regions))
        xyxy, labels = torch.from_numpy(workload.boxes(image, regions)), [UNKNOWN] * regions
        x = torch.cat([x.mean(0, keepdim=True), x]).half()
        graphs.append(make_graph(image, workload.SIZE, xyxy, torch.tensor(labels), (), features=x))
    path = Path(tempfile.mkdtemp(dir=case.folder))
    add_shard(path, graphs, [""] * len(graphs), {})
    store, examples = label_store(path, SpatialLabeller()), []
    for image in case.corpus:
        tokens = _text(workload.references(image))
        entry = CaptionedImage(str(image), "", list(map(" ".join, tokens)), tokens=tokens)
        examples.append(Example([entry], 0, store, image % STORED))
    return Corpus(examples, VOCABULARY, MAX_WORDS, cells=False)


def _text(captions: Sequence[Sequence[int]]) -> list[list[str]]:
    return [[VOCABULARY.words[word - 1] for word in words] for words in captions]


def _batch(corpus: Corpus, case: Case, turn: int) -> CaptionBatch:
    batch = corpus.batch(case.images(turn))
    return batch if case.device == "cpu" else batch.pin_memory()
