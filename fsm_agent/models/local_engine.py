"""A loaded model and its cache. The only module that imports torch."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from operator import eq
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging

from fsm_agent.machine.messages import Usage
from fsm_agent.models.base import ModelFailure
from fsm_agent.models.local_worker import Abandoned, Job, Written
from fsm_agent.models.markup import CALL, END_CALL, END_THINK, THINK

ZERO_WIDTH_SPACE = "\u200b"
_KEPT_TAGS = (CALL, END_CALL, THINK, END_THINK)


class Engine:
    def __init__(self, repo: str) -> None:
        """Load from disk alone. Raises `OSError` if files are missing."""
        device, dtype = _hardware()
        with _quiet():
            options = {"local_files_only": True, "trust_remote_code": False}
            self._model = AutoModelForCausalLM.from_pretrained(repo, dtype=dtype, **options).to(device)
            self._tokenizer = AutoTokenizer.from_pretrained(repo, **options)
        self._window = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or float("inf")
        added = self._tokenizer.added_tokens_decoder
        self._hidden = {token for token, it in added.items() if it.special and it.content not in _KEPT_TAGS}
        tags = [re.escape(it.content) for it in added.values() if it.content.startswith(("<", "[")) and it.content[1:]]
        self._tags = re.compile("|".join(tags) or "(?!)")
        self._cache: Any = None
        self._cached: list[int] = []
        self._job: Job | None = None
        # Reading a long prompt is one long step, so a cancel is looked for at every layer.
        for stack in self._model.modules():
            for layer in stack if isinstance(stack, torch.nn.ModuleList) else ():
                layer.register_forward_pre_hook(self._check_wanted)

    def write(self, job: Job) -> Written:
        self._job = job
        with _quiet(), torch.inference_mode():
            prompt = self._prompt(job)
            if len(prompt) >= self._window:
                problem = f"The prompt has {len(prompt)} tokens, and {job.repo} reads at most {self._window}."
                raise ModelFailure(problem, overflow=True)
            room = min(job.settings["max_new_tokens"], self._window - len(prompt))
            cache, reused = self._take_cache(prompt)
            writer = _Writer(self._decode, len(prompt), job)
            tokens = torch.tensor([prompt], device=self._model.device)
            output = self._model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                cache=cache,
                stopping_criteria=[writer],
                return_dict_in_generate=True,
                **{"use_cache": True, **job.settings, "max_new_tokens": room},
            )
        sequence = output.sequences[0].tolist()
        self._cache, self._cached = output.cache, sequence[:-1]  # The last token was never read.
        written = len(sequence) - len(prompt)
        ended = writer.stopped or sequence[-1] in _end_tokens(self._model.generation_config)
        return Written(writer.finish(), Usage(len(prompt), written, reused), cut=written >= room and not ended)

    def _prompt(self, job: Job) -> list[int]:
        messages = [
            message | {"content": self._as_text(message["content"])} if message["role"] in ("user", "tool") else message
            for message in job.messages
        ]
        text = self._tokenizer.apply_chat_template(
            messages, tools=job.tools or None, add_generation_prompt=True, tokenize=False
        )
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _as_text(self, content: str) -> str:
        """Break up control tokens, with which a web page could end its turn and speak as the system."""
        return self._tags.sub(lambda tag: tag[0][0] + ZERO_WIDTH_SPACE + tag[0][1:], content)

    def _take_cache(self, prompt: list[int]) -> tuple[Any, int]:
        """The last reply's cache, cut to what it shares with this prompt. If the reply fails, none is left."""
        cache, self._cache = self._cache, None
        # At least the prompt's last token must be read anew, to predict the next.
        shared = sum(takewhile(bool, map(eq, self._cached, prompt[:-1])))
        if cache is None or not shared:
            return None, 0
        if surplus := len(self._cached) - shared:
            try:
                cache.crop(-surplus)
            except (RuntimeError, ValueError, NotImplementedError):
                return None, 0  # A sliding window or a recurrent state cannot go back.
        return cache, shared

    def _decode(self, tokens: list[int]) -> str:
        shown = [token for token in tokens if token not in self._hidden]
        return str(self._tokenizer.decode(shown, clean_up_tokenization_spaces=False))

    def _check_wanted(self, *_: object) -> None:
        if self._job and self._job.abandoned.is_set():
            raise Abandoned


class _Writer:
    """A stopping criterion, which is shown each new token: passes the text on, and looks for the stop strings."""

    def __init__(self, decode: Callable[[list[int]], str], start: int, job: Job) -> None:
        self._decode, self._start, self._job = decode, start, job
        self._text, self._sent = "", 0
        self.stopped = False

    def __call__(self, tokens: Any, scores: Any, **_: object) -> Any:
        self._text = self._decode(tokens[0, self._start :].tolist())
        self._send(self._text.rstrip("\ufffd"))  # A character can take several tokens.
        self.stopped = any(stop in self._text for stop in self._job.stop)
        return torch.tensor([self.stopped], device=tokens.device)

    def finish(self) -> str:
        self._send(self._text)
        return self._text

    def _send(self, text: str) -> None:
        if self._job.on_text and len(text) > self._sent:
            self._job.on_text(text[self._sent :])
            self._sent = len(text)


def _end_tokens(config: GenerationConfig) -> list[int]:
    return config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]


def _hardware() -> tuple[Any, Any]:
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        return accelerator, "auto"
    # Without instructions for it, bfloat16 runs at a third of the speed of float32.
    able = torch.cpu.get_capabilities()
    return "cpu", torch.bfloat16 if any(has for name, has in able.items() if "bf16" in name) else torch.float32


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)
