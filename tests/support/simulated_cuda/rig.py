"""The training core on simulated GPUs, without the service."""

from core.spec.hardware import Device
from tests.support.rig import Rig
from tests.support.simulated_cuda.cards import GIB
from tests.support.simulated_cuda.process import on_cards
from tests.support.tiny import echo_rows, pair_rows


class CardRig(Rig):
    """Plans in this process, and runs the job's stages in another, on the simulated GPUs."""

    def use(self, *cards):
        self.cards, self.count, first = list(cards), len(cards), cards[0]
        self.device = Device(
            id=first.uuid,
            kind="cuda",
            name=first.name,
            memory_bytes=first.memory_bytes,
            host_memory_bytes=64 * GIB,
            capability=first.capability[0] + first.capability[1] / 10,
            fast_bfloat16=first.capability >= (8, 0),
        )
        return self

    def small_job(self, model, *, training=None, **spec):
        algorithm = spec.get("algorithm", "sft")
        rows = echo_rows(12) if algorithm in ("sft", "diffusion") else pair_rows(12)
        answers = {"max_new_tokens": 2} if algorithm in ("sft", "dpo", "kto") else {}
        return self.prepare(
            model,
            rows,
            data={"eval_fraction": 0.17},
            training={"max_steps": 2, "batch_size": 3} | (training or {}),
            evaluation={"general_text": False} | answers,
            **spec,
        )

    def run(self, model, **spec):
        """Trains, exports, evaluates and checks a small job."""
        run = on_cards(self.cards, _all_stages, self.small_job(model, **spec))
        assert run.report.error is None and run.report.checks
        return run

    def train(self, run, stop_after=None):
        return on_cards(self.cards, type(run).train, run, stop_after)


def _all_stages(run):
    return run.train().export().evaluate().check()
