import time

import pytest
import torch
from torch.nn import functional

from core.engine import kernel_choice, kernels, products
from core.engine.kernel_choice import KernelChoice, Kernels

CASES = [
    pytest.param(dtype, name, id=f"{str(dtype)[6:]}-{name}")
    for dtype in (torch.float32, torch.bfloat16)
    for name in kernels.available_kernels(dtype)
]
ONEDNN = KernelChoice(float32=Kernels(many_rows="onednn", few_rows="onednn_packed"))
needs_onednn = pytest.mark.skipif(not ONEDNN.runs_here(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def new_box(monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_choice.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(kernel_choice, "_in_use", None)
    torch.manual_seed(0)


def assert_near(found, exact, dtype):
    assert (found - exact).norm() <= exact.norm() * (1e-6 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("rows", [0, 20, 70])
@pytest.mark.parametrize(("dtype", "name"), CASES)
def test_each_kernel_gives_the_outputs_and_gradients_of_float64(monkeypatch, dtype, name, rows):
    chosen = Kernels(many_rows=name, few_rows=name)
    kernel_choice.use_kernels(KernelChoice(float32=chosen, bfloat16=chosen))
    monkeypatch.setattr(kernels, "WIDENED_AT_ONCE", 5000)
    shapes = (2, rows, 96), (130, 96), (130,)
    given = [torch.randn(shape, requires_grad=True) for shape in shapes]
    exact = [tensor.detach().double().requires_grad_() for tensor in given]
    pull = torch.randn(2, rows, 130)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        outputs = products.linear(*given)
    expected = functional.linear(*exact)
    (outputs * pull).sum().backward()
    (expected * pull).sum().backward()
    assert (outputs.dtype, outputs.shape) == (dtype, expected.shape)
    assert_near(outputs, expected, dtype)
    for tensor, other in zip(given, exact, strict=True):
        assert_near(tensor.grad, other.grad, dtype)


def test_few_rows_are_shared_among_the_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    given = torch.randn(5, 16), torch.randn(12, 16), torch.randn(12)
    torch.testing.assert_close(kernels.torch_product(*given), functional.linear(*given))


@needs_onednn
@pytest.mark.parametrize("slowed", ["torch", "onednn"])
def test_the_measurement_passes_over_a_slow_kernel(monkeypatch, slowed):
    monkeypatch.setattr(kernel_choice, "ROUNDS", 3)
    for name in kernels.KERNELS:
        pause = 0.03 if name.startswith(slowed) else 0
        monkeypatch.setitem(kernels.KERNELS, name, lambda *_, pause=pause: time.sleep(pause))
    chosen = kernel_choice.measure_kernels().float32
    assert not chosen.many_rows.startswith(slowed)
    assert not chosen.few_rows.startswith(slowed)


@needs_onednn
def test_a_box_measures_once_and_a_job_keeps_its_choice_on_another_box(monkeypatch, tmp_path):
    measured, notes = iter([ONEDNN, KernelChoice()]), []
    monkeypatch.setattr(kernel_choice, "measure_kernels", lambda: next(measured))
    for job in ("first", "second"):
        kernel_choice.use_kernels_of_job(tmp_path / job, "float32", notes.append)
        assert kernel_choice.kernels_in_use() == ONEDNN
    assert "oneDNN" in notes[0].message

    monkeypatch.setattr(kernel_choice, "processor_name", lambda: "another processor")
    kernel_choice.use_kernels_of_job(tmp_path / "third", "float32", notes.append)
    assert kernel_choice.kernels_in_use() == KernelChoice()
    kernel_choice.use_kernels_of_job(tmp_path / "first", "float32", notes.append)
    assert kernel_choice.kernels_in_use() == ONEDNN
    assert {note.level for note in notes} == {"info"}


def test_a_job_whose_kernel_is_missing_says_so_and_goes_on(monkeypatch, tmp_path):
    (tmp_path / kernel_choice.JOB_FILE).write_text(ONEDNN.model_dump_json())
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(kernel_choice, "measure_kernels", KernelChoice)
    notes = []
    kernel_choice.use_kernels_of_job(tmp_path, "float32", notes.append)
    assert [note.level for note in notes] == ["warn", "info"]
    assert kernel_choice.kernels_in_use() == KernelChoice()


def test_a_torn_file_is_written_again_and_an_unusable_folder_is_named(monkeypatch, caplog):
    monkeypatch.setattr(kernel_choice, "measure_kernels", lambda: ONEDNN)
    file = kernel_choice.box_file()
    file.parent.mkdir(parents=True)
    file.write_text('{"float32": {"many')
    assert kernel_choice.choice_of_box() == KernelChoice.model_validate_json(file.read_text())

    monkeypatch.setattr(kernel_choice.constants, "HF_ASSETS_CACHE", str(file))
    assert kernel_choice.choice_of_box() == ONEDNN
    assert "HF_ASSETS_CACHE" in caplog.text
