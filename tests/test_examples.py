"""The examples' real code, on tiny networks with random weights."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from matplotlib.image import imread

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

WORDS = ["the", "cat", "sat", "on", "a", "mat"]


def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py")))


def tiny_ddpm(folder):
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
    )
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def tiny_bert(tmp_path):
    torch.manual_seed(0)
    folder, tokens = tmp_path / "bert", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    config = transformers.DistilBertConfig(vocab_size=len(tokens), n_layers=1, n_heads=2, dim=16, hidden_dim=32)
    transformers.DistilBertForMaskedLM(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(tokens))
    return str(folder)


def test_cifar10_saves_a_grid(tmp_path):
    output = tmp_path / "grid.png"
    example("cifar10").main(["--model", tiny_ddpm(tmp_path), "--images=6", "--steps=3", "-o", str(output)])
    assert imread(output).shape == (2 * 32, 3 * 32, 3)


def test_distilbert_fills_a_prompt_and_lowers_the_held_out_loss(tiny_bert, tmp_path, capsys):
    text, tuned = tmp_path / "text.txt", tmp_path / "tuned"
    text.write_text("the cat sat on a mat unknown " * 100)
    options = ["--model", tiny_bert, "--text", str(text), "--prompt", "the [MASK] sat [MASK] a mat"]
    example("distilbert").main([*options, "--length=6", "--steps=150", "--lr=1e-2", "-o", str(tuned)])
    pretrained, fine_tuned = capsys.readouterr().out.split("Fine-tuned:")

    word = "|".join(WORDS)
    assert len(re.findall(f"the ({word}) sat ({word}) a mat", pretrained)) == 4
    assert fine_tuned.count("the cat sat on a mat") == 4
    before, after = map(float, re.search(r"(\S+) -> (\S+)", fine_tuned).groups())
    assert after < before / 5

    example("distilbert").main([*options, "--model", str(tuned), "--steps=0"])
    assert capsys.readouterr().out.count("the cat sat on a mat") == 4


def test_default_prose_repeats_no_paragraph():
    paragraphs = example("distilbert").python_prose().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 300


@pytest.mark.parametrize(
    ("name", "arguments", "pattern", "limit"),
    [
        ("torus", ["chessboard", "--steps", "400", "--samples", "500"], r"dark squares: ([\d.]+)%", 80),
        ("digits_labelled", ["--steps", "400", "--samples", "200"], r"reads ([\d.]+)%", 40),
    ],
)
def test_a_short_run_already_learns(name, arguments, pattern, limit, tmp_path, capsys):
    pytest.importorskip("sklearn")
    example(name).main([*arguments, "-o", str(tmp_path / "out.png")])
    assert float(re.search(pattern, capsys.readouterr().out)[1]) > limit
    assert imread(tmp_path / "out.png").std() > 0


def test_reflected_digits_stay_between_the_walls(tmp_path, capsys):
    pytest.importorskip("sklearn")
    example("digits_interval").main(["--steps", "20", "-o", str(tmp_path / "out.png")])
    low, high = map(float, re.search(r"lie in \[(\S+), (\S+)\]", capsys.readouterr().out).groups())
    assert 0 <= low < 1 and 15 < high <= 16


def test_stable_noise_keeps_heavy_tails_after_a_short_run(tmp_path, capsys):
    example("heavy_tails").main(["--steps", "150", "--samples", "3000", "-o", str(tmp_path / "out.png")])
    distance, percentile, _ = map(float, re.search(r"α-stable(.*)", capsys.readouterr().out)[1].split())
    assert distance < 0.06 and percentile > 5
