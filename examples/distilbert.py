"""Runs a masked language model as a masking diffusion: fills in a prompt, then fine-tunes on a text.

pip install -e ".[examples]"
python examples/distilbert.py --prompt "the capital of france is [MASK]." --text book.txt
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, AutoTokenizer, PreTrainedTokenizerBase

import dmmc

PROMPT = "the function returns a [MASK] [MASK] if the argument is [MASK], and raises an [MASK] otherwise."
HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 128


def fill(model: dmmc.Model, net: nn.Module, tokenizer: PreTrainedTokenizerBase, prompt: str, seed: int) -> str:
    """Four completions of the prompt's mask tokens, one to a line."""
    known = torch.tensor(tokenizer.encode(prompt, add_special_tokens=False))
    blanks, generator = known == tokenizer.mask_token_id, torch.Generator().manual_seed(seed)
    filled = model.sample(net, (4, len(known)), known=known, mask=blanks, steps=32, generator=generator)
    return "\n".join(f"  {tokenizer.decode(tokens)}" for tokens in filled)


def python_prose() -> str:
    """Python's help, whose topics overlap: a repeated paragraph would leak into held-out text."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    return "\n\n".join(text for text in paragraphs if text[:1].isalpha() and text.endswith("."))


def split(text: str, tokenizer: PreTrainedTokenizerBase, length: int) -> tuple[Tensor, Tensor]:
    """Rows of `length` tokens to train on, and rows from the end of the text to hold out."""
    tokens = torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    tokens = tokens[~torch.isin(tokens, torch.tensor(tokenizer.all_special_ids))]
    if len(tokens) < 2 * length:
        raise SystemExit(f"The text has {len(tokens)} tokens, but two rows of --length need {2 * length}.")
    rows = tokens.unfold(0, length, length)
    held_out = min(max(1, int(HELD_OUT_SHARE * len(rows))), MOST_HELD_OUT)
    return rows[:-held_out], rows[-held_out:]


@torch.no_grad()
def held_out_loss(model: dmmc.Model, net: nn.Module, rows: Tensor) -> float:
    """Nats per token. Every call draws the same times and masks, so a change is the network's alone."""
    generator = torch.Generator().manual_seed(0)
    totals = [model.loss(net, batch, reduction="sum", generator=generator) for batch in rows.split(16)]
    return float(sum(totals)) / rows.numel()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fills in a prompt, and fine-tunes on a text.")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a Hub name, or a folder")
    parser.add_argument("--prompt", default=PROMPT, help="text with [MASK] for each token to fill in")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to fine-tune on; by default, Python's help")
    parser.add_argument("--steps", type=int, default=60, help="of fine-tuning; 0 only fills in the prompt")
    parser.add_argument("--length", type=int, default=32, help="tokens in a row")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("-o", "--output", type=Path, help="a folder to save the fine-tuned model in")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    text = options.text.read_text(encoding="utf-8") if options.text else python_prose()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    bert = AutoModelForMaskedLM.from_pretrained(options.model)
    # It was trained on text between [CLS] and [SEP], which are not part of what is modelled.
    net = dmmc.from_transformers(bert, tokenizer, add_special_tokens=True).to(options.device)
    model = net.matching_model()

    prompt = options.prompt.replace("[MASK]", tokenizer.mask_token)
    print(f"Prompt:\n  {prompt}\nPretrained:\n{fill(model, net, tokenizer, prompt, options.seed)}")
    if not options.steps:
        return

    training, held_out = (rows.to(options.device) for rows in split(text, tokenizer, options.length))
    before = held_out_loss(model, net, held_out)
    dmmc.fit(
        model,
        net,
        training,
        steps=options.steps,
        batch_size=options.batch_size,
        lr=options.lr,
        generator=torch.Generator().manual_seed(options.seed),
    )
    print(f"Fine-tuned:\n{fill(model, net, tokenizer, prompt, options.seed)}")
    print(f"Held-out loss, in nats per token: {before:.3f} -> {held_out_loss(model, net, held_out):.3f}")
    if options.output:
        bert.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
