import pytest
from metrics import score, trustworthiness


def test_scores_of_a_worked_example():
    # Errors are 1, 2, missing and over the cap. Ranks (1, 2, 0, 3) stand against (0, 3, 1, 2).
    found = score([1.0, 8.0, None, 50.0], [0.0, 10.0, 2.0, 6.0])
    assert found == pytest.approx({"error": (0.1 + 0.2 + 1 + 1) / 4, "spearman": 0.6, "regret": 0.4})


def test_tied_estimates_share_their_rank_and_regret():
    assert score([1.0, 5.0, 5.0], [0.0, 2.0, 4.0]) == pytest.approx(
        {"error": (0.25 + 0.75 + 0.25) / 3, "spearman": 0.75**0.5, "regret": 0.25}
    )


def test_trustworthiness_of_a_worked_example():
    trial = {
        "truth": [0.0, 10.0, 4.0, 6.0],
        "stderr": [0.0, 0.5, 1.0, 0.0],
        "interval": [(-1, 1), (4, 8), (6, 12), None],
        "trust": ["ok", "ok", "weak", "unsupported"],
        "leads": [(0, 1, -11, -9), (0, 2, -3, 0)],
    }
    assert trustworthiness([trial]) == pytest.approx(
        {
            "covered": 0.5,
            "half-width": 0.2,
            "paired": 0.5,
            "ok": 0.5,
            "unsupported": 0.25,
            "wrongly ok": 0.25,
        }
    )
