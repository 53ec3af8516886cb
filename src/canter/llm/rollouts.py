"""Sampling whole replies, which may call tools over several turns, as the very tokens that the model read and wrote."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from canter.llm import chat
from canter.llm.generation import Reply, generate
from canter.llm.packing import Tokens
from canter.llm.products import Products
from canter.llm.prompts import Message
from canter.llm.reader import Past
from canter.llm.tool_format import ToolCall, answering, calling
from canter.llm.tools import Tools
from canter.llm.wrapper import TransformersWrapper


@dataclass
class Rollout:
    """`tokens` follow the `prompt`. Those of tools' results are not `sampled`, and have 0 among the `log_probs`.

    `text` is that of the latest turn. One that is not `finished` ran out of tokens or of turns.
    """

    prompt: Tokens
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    text: str = ""
    finished: bool = False
    calls: int = 0
    failed_calls: int = 0

    @property
    def full(self) -> Tokens:
        return (*self.prompt, *self.tokens)

    def append(self, tokens: Sequence[int], log_probs: Sequence[float] | None = None) -> None:
        self.tokens += tokens
        self.log_probs += log_probs or [0.0] * len(tokens)
        self.sampled += [log_probs is not None] * len(tokens)


def roll_out(
    policy: TransformersWrapper,
    prompts: Sequence[Tokens],
    tools: Tools | None = None,
    max_turns: int = 0,
    greedy: bool = False,
    products: Products | None = None,
) -> list[Rollout]:
    """A reply to each prompt. Tools' results count toward the policy's `max_new_tokens`, and 0 turns are no limit."""
    sampling, stops = replace(policy.sampling, do_sample=not greedy), policy._stops()
    rollouts = going = [Rollout(prompt) for prompt in prompts]
    pasts: dict[Tokens, Past] | None = None if tools is None else {}
    turn = 0
    while going:
        rooms = [sampling.max_new_tokens - len(rollout.tokens) for rollout in going]
        replies = generate(policy.model, [rollout.full for rollout in going], sampling, stops, rooms, pasts, products)
        turn += 1
        asking = []
        for rollout, reply in zip(going, replies, strict=True):
            if calls := _take_turn(rollout, reply, reply.tokens[-1] in stops, policy, tools):
                asking.append((rollout, calls, reply.past))
        if tools is None or turn == max_turns:
            break
        results = iter(tools.run([call for _, calls, _ in asking for call in calls]))
        going, pasts = [], {}
        for rollout, calls, past in asking:
            if _answer(rollout, calls, [next(results) for _ in calls], tools, sampling.max_new_tokens):
                going.append(rollout)
                pasts[rollout.full] = past
    return rollouts


def _take_turn(
    rollout: Rollout, reply: Reply, ended: bool, policy: TransformersWrapper, tools: Tools | None
) -> list[ToolCall]:
    """Add what the model said. Returns its calls."""
    rollout.text = chat.decode_reply(policy.tokenizer, rollout.full, reply.tokens[:-1] if ended else reply.tokens)
    rollout.append(reply.tokens, reply.log_probs)
    words, calls = tools.read(rollout.text) if tools and ended else (rollout.text, [])
    rollout.messages.append(calling(calls, words) if calls else {"role": "assistant", "content": rollout.text})
    rollout.finished = ended and not calls
    return calls


def _answer(rollout: Rollout, calls: list[ToolCall], results: list[tuple[str, bool]], tools: Tools, most: int) -> bool:
    """Add the results, if they leave the model room to go on. Returns whether they did."""
    texts = [text for text, _ in results]
    rollout.calls += len(calls)
    rollout.failed_calls += sum(failed for _, failed in results)
    tokens = tools.tokens_after(calls, texts)
    if len(rollout.tokens) + len(tokens) >= most:
        return False
    rollout.append(tokens)
    rollout.messages += answering(calls, texts)
    return True
