import torch

from carq_cli.training.data.reservoir import StratifiedReservoir


def test_a_rare_label_keeps_all_rows_and_a_common_one_is_sampled_throughout():
    reservoir = StratifiedReservoir(400)
    for batch in torch.arange(10_000).split(50):
        reservoir.add_rows(batch[:, None], (batch % 500 == 0).long())
    rows, labels = reservoir.get_rows()
    assert reservoir.seen_counts == {0: 9980, 1: 20}
    assert rows[labels == 1, 0].tolist() == list(range(0, 10_000, 500))
    quarter_counts = (rows[labels == 0, 0] // 2500).bincount()
    assert quarter_counts.sum() == 380 and quarter_counts.min() > 70
