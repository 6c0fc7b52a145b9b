import torch

from core.engine import head


def test_of_tied_tokens_only_the_first_is_a_hit(monkeypatch):
    monkeypatch.setattr(head, "TILE_LOGITS", 1)
    targets, hidden = torch.arange(600), torch.ones(600, 1)
    for best in ([], [3, 7], [300, 599], [255, 256]):  # with none, the model has collapsed
        weight = torch.zeros(600, 1)
        weight[best] = 1
        *_, hits = head.score_targets(hidden, head.Head(weight, None), targets)
        assert torch.equal(hits, (hidden @ weight.T).argmax(dim=1) == targets)
