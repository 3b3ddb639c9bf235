"""`CausalLM`: its labels, a pretrained model's loss, and both recipes in a `Trainer`."""

import numpy as np
import pytest
import torch

import tritonops
from examples.stdlib_functions import functions
from tests.support import DEVICE, captured
from tritonops.data import Concat, DeviceDataLoader, MixtureSampler, Pack, Pad, Ragged
from tritonops.integrations.transformers import CausalLM

ROWS, ANSWERS, NO = [[5, 6, 7, 8], [3, 4]], [[0, 0, 1, 1], [1, 1]], -100


@pytest.fixture(autouse=True)
def plain_torch():
    with tritonops.backend("torch"):
        yield


def batch_of(data, size=2, model=None, **options):
    transform = CausalLM(model, check_packs=model is not None)
    return next(iter(DeviceDataLoader(data, size, transform=transform, **options)))


def packed(data, length):
    return {name: Ragged.from_rows(rows).packed(length) for name, rows in data.items()}


@pytest.mark.parametrize(
    "more",
    [
        {"completion_mask": ANSWERS},
        {"assistant_masks": ANSWERS},
        {"labels": [[NO, NO, 7, 8], [3, 4]]},
        {"prompt_lengths": [2, 0]},
    ],
)
def test_labels(more):
    data = {"input_ids": ROWS} | more
    assert batch_of(data, ragged=Pad(9))["labels"].tolist() == [[NO, NO, 7, 8], [NO, 4, NO, NO]]
    left = batch_of(data, ragged=Pad(-1, side="left"))
    assert left["labels"].tolist() == [[NO, NO, 7, 8], [NO, NO, NO, 4]]
    assert left["position_ids"][1, 2:].tolist() == [0, 1] and left["input_ids"].min() == 0
    assert left.keys() == {"input_ids", "labels", "attention_mask", "position_ids"}
    if "prompt_lengths" not in more:
        assert batch_of(data, ragged=Pack())["labels"].tolist() == [[NO, NO, 7, 8, NO, 4]]
        assert batch_of(packed(data, 7))["labels"].tolist() == [[NO, NO, 7, 8, NO, 4, NO]]


def test_dense_tokens_and_a_tokenizers_own_padding():
    assert batch_of(np.uint16([[4, 5, 6]]))["labels"].tolist() == [[NO, 5, 6]]
    batch = batch_of({"input_ids": [[4, 5, 0]], "attention_mask": [[1, 1, 0]]})
    assert batch["labels"].tolist() == [[NO, 5, NO]] and batch["attention_mask"].sum() == 2


@pytest.mark.parametrize(
    "data, ragged, message",
    [
        ({"input_ids": ROWS, "loss_mask": ANSWERS}, None, "'loss_mask' would not mask"),
        ({"tokens": ROWS}, None, "'input_ids'"),
        ({"input_ids": ROWS, "labels": [1, 0]}, None, "labels has shape"),
        ({"input_ids": ROWS, "labels": [[1, 2, 3, 4], [1]]}, None, "same lengths"),
        ({"input_ids": ROWS, "prompt_lengths": [1, 1]}, Pack(), "give a completion_mask"),
        ({"input_ids": ROWS, "prompt_lengths": [1, 1]}, Pad(length=3, keep="end"), "keep='end'"),
    ],
)
def test_bad_input(data, ragged, message):
    with pytest.raises((TypeError, ValueError), match=message):
        batch_of(data, ragged=ragged)


@pytest.mark.cuda
def test_a_packed_step_is_one_graph():
    def trainer():
        torch.manual_seed(0)
        table = torch.nn.Embedding(9, 9).to(DEVICE)
        optimizer = torch.optim.SGD(table.parameters(), 1.0)
        data = packed({"input_ids": ROWS * 3, "completion_mask": ANSWERS * 3}, 6)
        options = {"seed": 0, "device": DEVICE, "transform": CausalLM(check_packs=False)}
        batches = DeviceDataLoader(data, 2, True, **options).stream()

        def step():
            batch = next(batches)
            logits = table(batch["input_ids"][:, :-1]).transpose(1, 2)
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:])
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    with tritonops.backend("triton"):
        step, eager = trainer(), trainer()
        graph, loss = captured(step)
        first = eager()
        for _ in range(4):
            graph.replay()
            torch.testing.assert_close(loss, eager())
    assert loss < first


def test_packs_need_a_model_that_was_checked():
    rows = Ragged.from_rows(ROWS)
    assert list(DeviceDataLoader(rows, 2, transform=CausalLM()))
    for data, ragged in ((rows.packed(8), None), (rows, Pack())):
        with pytest.raises(ValueError, match=r"give CausalLM\(model\)"):
            list(DeviceDataLoader(data, 2, ragged=ragged, transform=CausalLM()))
    with pytest.raises(TypeError, match="model is a Linear"):
        CausalLM(torch.nn.Linear(2, 2))


@pytest.mark.integration
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "mixtral", "bloom", "mpt", "mamba", "lfm2"])
def test_packs_are_refused_for_a_model_that_mixes_their_rows(kind, dtype):
    """With fresh weights the dependence is weak: in bfloat16 it is no more than rounding."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    layers = {"layer_types": ["conv", "full_attention"]} if kind == "lfm2" else {}
    config = transformers.AutoConfig.for_model(kind, vocab_size=99, **sizes, **heads, **layers)
    model = transformers.AutoModelForCausalLM.from_config(config).to(dtype).train()
    with torch.inference_mode():
        transform = CausalLM(model)
    rows = Ragged.from_rows(ROWS)
    padded, packs = (DeviceDataLoader(x, 2, transform=transform) for x in (rows, rows.packed(8)))
    assert model.training and all(x.grad is None for x in model.parameters()) and list(padded)
    if kind in ("llama", "mixtral"):
        assert list(packs)
    else:
        with pytest.raises(ValueError, match="see one another"):
            list(packs)


@pytest.fixture(scope="module")
def text():
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    texts = [function.docstring for function in functions()[:60]]
    return transformers, tokenizer, tokenizer(texts, truncation=True, max_length=48)["input_ids"]


@pytest.mark.integration
@pytest.mark.network
@torch.no_grad()
def test_the_loss_is_that_of_transformers_own_collator(text):
    (transformers, tokenizer, _), data = text, {"input_ids": text[2][:10]}
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    expected = model(**collator(data["input_ids"])).loss
    batches = [batch_of(data, 10, model, ragged=way) for way in (Pad(), Pad(side="left"), Pack())]
    for batch in (*batches, batch_of(packed(data, 96), 10, model)):
        torch.testing.assert_close(model(**batch).loss, expected)


@pytest.mark.integration
@pytest.mark.network
@pytest.mark.parametrize("mixes", [False, True])
def test_a_trainer_resumes_exactly(text, mixes, tmp_path):
    transformers, _, rows = text
    rows = [[token % 500 for token in row] for row in rows]
    data, options = packed({"input_ids": rows}, 64), {"shuffle": True}
    if mixes:
        data = Concat([Ragged.from_rows(rows[:20]), Ragged.from_rows(rows[20:])])
        data, options = data.packed(32, split=True), {"sampler": MixtureSampler([3, 1], 16)}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return DeviceDataLoader(data, 4, seed=0, transform=CausalLM(self.model), **options)

    def weights(checkpoint=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=500, n_embd=16, n_layer=1, n_head=2)
        settings = {"max_steps": 14, "save_steps": 5, "use_cpu": True, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        Trainer(model := transformers.GPT2LMHeadModel(config), arguments).train(checkpoint)
        return model.state_dict()

    unbroken = weights()
    for step in (5, 10):
        resumed = weights(str(tmp_path / f"checkpoint-{step}"))
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
