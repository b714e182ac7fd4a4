"""Models whose next-token probabilities are looked up, so that a test can know every answer's chance."""

from collections import defaultdict
from types import SimpleNamespace

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import odistill as od

QUESTION = [{"role": "user", "content": "?"}]


class Table(LlamaForCausalLM):
    """`rows` maps each beginning of an answer to its row of logits. Any other text is followed by a stop."""

    def forward(self, input_ids, **_):
        ids = input_ids[0].tolist()
        rows = [self.rows.get(tuple(ids[self.start : at + 1]), 0) for at in range(len(ids))]
        return SimpleNamespace(logits=self.lm_head(self.table[rows][None]))


def table_model(tokenizer, following, stop_ids=None):
    """`following` maps a tuple of answer ids to the chances of the next."""
    size = len(tokenizer)
    shape = dict(hidden_size=2, intermediate_size=1, num_hidden_layers=0, num_attention_heads=1, head_dim=2)
    network = Table(
        LlamaConfig(vocab_size=size, bos_token_id=None, eos_token_id=stop_ids or tokenizer.eos_token_id, **shape)
    )
    network.lm_head = torch.nn.Identity()
    network.rows, network.start = {before: at + 1 for at, before in enumerate(following)}, 0
    logits = torch.full((len(following) + 1, size), -60.0)
    for row, chances in enumerate([{tokenizer.eos_token_id: 1.0}, *following.values()]):
        logits[row, list(chances)] = torch.tensor(list(chances.values())).log()
    network.table = torch.nn.Parameter(logits)
    model = od.load(network.eval(), tokenizer)
    network.start = len(model.chat.prompt_ids(QUESTION))
    return model


def saying(tokenizer, texts):
    """The model that gives each of `texts` its chance, in the tokens that are usual for it."""
    chat, mass = table_model(tokenizer, {}).chat, defaultdict(lambda: defaultdict(float))
    for text, chance in texts.items():
        ids = chat.answer_ids(text, trim=False)
        for at, token in enumerate(ids):
            mass[tuple(ids[:at])][token] += chance
    return table_model(tokenizer, mass)
