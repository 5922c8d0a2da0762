"""Models from diffusers and transformers as networks. They are tiny, with random weights."""

import copy
import pickle

import pytest
import torch

import dmmc

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "on", "a", "mat"]
PAD, CLS, SEP, MASK, FIRST_WORD, STATES = 0, 2, 3, 4, 5, 13
TEXT = torch.tensor([[5, 6, 7, 8, 9], [9, 10, 7, PAD, PAD], [PAD, 5, 10, 7, 8]])
TIMES = torch.full((3,), 0.5)


def seeded():
    return torch.Generator().manual_seed(0)


def tiny_unet(**options):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    return diffusers.UNet2DModel(4, layers_per_block=1, norm_num_groups=4, **blocks, **options).eval()


class Oracle(torch.nn.Module):
    """The exact model for data that is always 1, at a scheduler's own whole timesteps."""

    def __init__(self, scheduler):
        super().__init__()
        self.scheduler, self.seen = scheduler, []

    def forward(self, x, timestep):
        self.seen.append(timestep)
        signal = self.scheduler.alphas_cumprod.double()[timestep.round().long(), None]
        noise = (x - signal.sqrt()) / (1 - signal).sqrt()
        velocity = signal.sqrt() * noise - (1 - signal).sqrt()
        outputs = {"epsilon": noise, "sample": torch.ones_like(x), "v_prediction": velocity}
        return (outputs[self.scheduler.config.prediction_type],)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "prediction_type": "sample"},
        {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"},
        {"trained_betas": [0.5, 0.1, 0.3, 0.01], "num_train_timesteps": 4},
    ],
)
def test_each_timestep_is_called_with_the_noise_that_it_was_trained_on(config):
    scheduler = diffusers.DDPMScheduler(**config)
    net = dmmc.from_diffusers(oracle := Oracle(scheduler), scheduler)
    model, last = net.matching_model("torch").eval(), len(scheduler) - 1
    steps = torch.tensor([0, 1, last // 2, last - 1, last])
    early, late = torch.full((5,), net.t_min, dtype=torch.float64), torch.ones(5, dtype=torch.float64)
    for _ in range(50):
        t = (early + late) / 2
        passed = (net.timestep(t) > steps) | (net.timestep(t) == last)
        early, late = torch.where(passed, early, t), torch.where(passed, t, late)
    clean = torch.zeros(5, dtype=torch.float64)
    variance = (-2 * model.log_transition(clean, clean, t)).exp() / (2 * torch.pi)
    torch.testing.assert_close(variance, 1 - scheduler.alphas_cumprod[steps].double(), rtol=1e-5, atol=0)
    assert model.loss(net, torch.ones(5, 64, dtype=torch.float64), t=t) < 1e-5

    oracle.seen.clear()
    times = [*model.times(4, (1, 64))[:-1], model.t_min]
    samples = model.sample(net, (1, 64), steps=times, solver="euler", dtype=torch.float64)
    assert (oracle.seen[0].item(), oracle.seen[-1].item()) == pytest.approx((last, 0), abs=1e-3)
    assert min(model.times(4000, (1, 64))[:-1]) >= model.t_min
    torch.testing.assert_close(samples, torch.ones_like(samples), atol=1e-4, rtol=0)


def test_a_schedule_that_ends_with_no_signal_starts_at_its_last_timestep():
    scheduler = diffusers.DDIMScheduler(rescale_betas_zero_snr=True, prediction_type="v_prediction")
    net = dmmc.from_diffusers(tiny_unet(), scheduler)
    assert net.timestep(torch.tensor([1.0, net.t_min])).tolist() == pytest.approx([999, 0], abs=1e-3)


def test_a_flow_matching_model_has_its_schedulers_noise_and_target():
    scheduler, x0, noise = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), torch.randn(3, 8), torch.randn(3, 8)
    timesteps, t = scheduler.timesteps[[100, 500, 900]], scheduler.sigmas[[100, 500, 900]]
    net = dmmc.from_diffusers(tiny_unet(), scheduler)
    torch.testing.assert_close(net.timestep(t), timesteps)
    xt = scheduler.scale_noise(x0, timesteps, noise)
    assert net.matching_model("torch").integrand(noise - x0, x0, xt, t).max() < 1e-9


def test_a_unet_gets_its_conditioning_and_loses_its_variance_channels():
    unet = tiny_unet(out_channels=6, num_class_embeds=2, time_embedding_type="learned", num_train_timesteps=1000)
    net = dmmc.from_diffusers(unet, diffusers.DDPMScheduler(variance_type="learned_range"))
    x, labels = torch.randn(2, 3, 4, 4), torch.tensor([0, 1])
    out = pickle.loads(pickle.dumps(net))(x, torch.tensor([net.t_min, 1.0]), class_labels=labels)
    assert torch.equal(out, unet(x, torch.tensor([0, 999]), labels).sample[:, :3])


@pytest.mark.parametrize("scheduler", ["EDMEulerScheduler", "ScoreSdeVeScheduler"])
def test_another_kind_of_scheduler_is_refused(scheduler):
    with pytest.raises(dmmc.Error, match=f"{scheduler} is neither"):
        dmmc.from_diffusers(tiny_unet(), getattr(diffusers, scheduler)())


def tiny_lm(family, head="ForMaskedLM"):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {"embedding_size": 4, "intra_bottleneck_size": 8} if family == "MobileBert" else {}
    config = getattr(transformers, f"{family}Config")(vocab_size=STATES, pad_token_id=PAD, **sizes)
    module = getattr(transformers, family + head)(config).eval()
    for weight in module.parameters():  # biases start at zero, where leaving one out would not show
        torch.nn.init.normal_(weight, std=0.5)
    return module


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "vocab.txt").write_text("\n".join(TOKENS))
    return transformers.BertTokenizer.from_pretrained(folder)


def whole(out):
    return out.whole() if isinstance(out, dmmc.Projected) else out


@pytest.mark.parametrize(
    ("family", "is_projected"),
    [("DistilBert", True), ("Bert", True), ("Roberta", True), ("Esm", False), ("MobileBert", False)],
)
def test_the_output_is_the_models_logits(family, is_projected):
    module = tiny_lm(family)
    net, parts = dmmc.from_transformers(module), dict(module.named_modules())
    for _ in range(2):
        out = net(TEXT, TIMES, attention_mask=(TEXT != PAD).tolist())
        assert isinstance(out, dmmc.Projected) == is_projected
        torch.testing.assert_close(whole(out), module(TEXT, attention_mask=TEXT != PAD).logits)
    assert dict(module.named_modules()) == parts and net.ignores_time


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", [torch.Tensor.tanh, torch.Tensor.tanh_, lambda z: z.view(3, 5, STATES) + 1])
def test_logits_that_are_changed_after_the_output_layer_are_not_projected(change, mode):
    module = tiny_lm("Bert")
    net = dmmc.from_transformers(module)
    with mode():
        assert isinstance(net(TEXT, TIMES), dmmc.Projected)
        module.cls.register_forward_hook(lambda _, arguments, logits: change(logits))
        assert torch.equal(net(TEXT, TIMES), module(TEXT).logits)


def test_special_tokens_go_inside_the_padding(tokenizer):
    module = tiny_lm("Roberta")
    net = dmmc.from_transformers(module, tokenizer, add_special_tokens=True)
    for row, found in zip(TEXT, whole(net(TEXT, TIMES, attention_mask=TEXT != PAD)), strict=True):
        words = row[row != PAD]
        wanted = module(torch.tensor([[CLS, *words, SEP]])).logits[0, 1:-1]
        torch.testing.assert_close(found[row != PAD], wanted)
        torch.testing.assert_close(whole(net(words[None], TIMES[:1]))[0], wanted)


def test_a_masked_model_trains_as_through_its_logits_and_samples_only_words(tokenizer):
    module = tiny_lm("DistilBert")
    net, twin = dmmc.from_transformers(module, tokenizer), copy.deepcopy(module)
    model, real = net.matching_model("torch"), TEXT != PAD
    model.loss(net, TEXT, mask=real, generator=seeded(), net_kwargs={"attention_mask": real}).backward()
    model.loss(lambda x, t: twin(x, real).logits, TEXT, mask=real, generator=seeded()).backward()
    torch.testing.assert_close(*([weight.grad for weight in m.parameters()] for m in (module, twin)))
    samples = model.sample(net, (16, 5), steps=4)
    assert samples.min() >= FIRST_WORD and samples.max() < len(TOKENS)


def test_what_is_not_a_masked_language_model_is_refused():
    with pytest.raises(dmmc.Error, match="AutoModelForMaskedLM"):
        dmmc.from_transformers(tiny_lm("Bert", "Model"))
    with pytest.raises(dmmc.Error, match="is causal"):
        dmmc.from_transformers(tiny_lm("GPT2", "LMHeadModel"))
    with pytest.raises(dmmc.Error, match="needs a tokenizer"):
        dmmc.from_transformers(tiny_lm("Bert")).matching_model()
