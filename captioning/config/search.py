"""The settings of decoding."""

from dataclasses import dataclass
from typing import Literal

from relgraph.errors import InputError, require_positive, require_share


@dataclass
class SearchConfig:
    method: Literal["beam", "greedy", "sample"] = "beam"
    """How words are chosen."""
    beam_size: int = 3
    """Captions kept at each step."""
    n_best: int = 1
    """Captions to give for each image: the beam's best, or as many samples."""
    length_penalty: float = 0.7
    """The exponent of eq. 31; higher favours longer captions."""
    min_words: int = 1
    """The shortest caption."""
    max_words: int = 20
    """The longest caption."""
    repeat_ngram: int | None = None
    """Hold back a word that would repeat an n-gram of this length."""
    repeat_penalty: float | None = None
    """What that takes from the word's log-probability; unset, the word is forbidden."""
    temperature: float = 1.0
    """Sampling: divides the log-probabilities."""
    top_k: int | None = None
    """Sampling: draw from this many of the likeliest words."""
    top_p: float = 1.0
    """Sampling: draw from the fewest words that hold this much probability."""
    seed: int = 0
    """Sampling: the same seed and images give the same captions."""
    fusion: Literal["fixed", "entropy", "kl", "primary"] = "fixed"
    """DUPLEX: how the two paths are weighed; `primary` decodes without the second."""
    alpha: float = 0.5
    """DUPLEX: the primary path's share in fixed fusion."""
    mask_draft: bool = True
    """DUPLEX: hide the draft's word at the step being decoded."""
    compile: bool = False
    """Run each word's step through `torch.compile`; on a GPU, replay it as a CUDA graph."""
    groups: int = 1
    """Diverse beam search: split the beam into this many groups, which give `n_best` in turn."""
    diversity: float = 1.0
    """What a group pays for a word, for each beam of an earlier group that has just chosen it."""

    def __post_init__(self) -> None:
        require_positive(self, "beam_size", "n_best", "min_words", "max_words", "repeat_ngram")
        require_positive(self, "repeat_penalty", "temperature", "top_k", "top_p")
        require_positive(self, "length_penalty", "diversity", or_zero=True)
        require_positive(self, "groups")
        require_share(self, "top_p", "alpha")
        if self.min_words > self.max_words:
            raise InputError(f"min_words ({self.min_words}) is above max_words ({self.max_words})")
        most = {"beam": self.beam_size, "greedy": 1}.get(self.method, self.n_best)
        if self.n_best > most:
            raise InputError(f"n_best ({self.n_best}) needs sampling, or a beam_size as large")
        if self.method != "sample" and (self.temperature, self.top_k, self.top_p) != (1, None, 1):
            raise InputError("temperature, top_k and top_p need --search.method sample")
        if self.method != "beam" and self.groups > 1:
            raise InputError(f"groups need --search.method beam, not {self.method}")
        if self.beam_size % self.groups:
            raise InputError(
                f"beam_size ({self.beam_size}) must be a multiple of groups ({self.groups})"
            )
        if self.repeat_penalty and not self.repeat_ngram:
            raise InputError("repeat_penalty needs --search.repeat_ngram")
