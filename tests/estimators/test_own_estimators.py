"""Estimators that users pass."""

import numpy as np
import pytest
from helpers import constant, linear_system_log, linear_system_value

import torch_ope
from torch_ope import InputError, PointEstimate, RidgeEmbedding, evaluate

JOB = {"features": lambda s, a: s + 0 * a, "gamma": 0.9}


def test_an_estimator_gets_the_rows_and_its_values_are_reported():
    def by_the_layer(problem):
        found = []
        for policy, nu0 in enumerate(problem.nu0):
            layer = RidgeEmbedding(1e-6)
            for rows in problem.batches(policy):
                layer.update(rows.phi, rows.next_phi, rows.reward)
            found.append(PointEstimate(layer.solve().value(nu0, gamma=0.9).item(), 0.1))
        return found

    log, policies = linear_system_log(), [constant(0.5), constant(0.0)]
    own = evaluate(log, policies, features=lambda s: s, gamma=0.9, estimator=by_the_layer)
    truths = [linear_system_value(a, a * a, 0.9) for a in (0.5, 0.0)]
    np.testing.assert_allclose([result.value for result in own], truths, rtol=0.04)
    assert np.ptp(own[0].interval) == pytest.approx(2 * 0.196, rel=1e-3) and own[0].trust == "weak"
    assert own.settings["estimator"] == "by_the_layer"


def test_the_papers_estimator_can_be_passed_like_any_other():
    log = linear_system_log()
    passed, flagged = (
        evaluate(log, constant(0.5), **JOB, **how)[0]
        for how in ({"estimator": torch_ope.linear_fqi}, {"reweight": False})
    )
    assert passed == flagged and passed.value != evaluate(log, constant(0.5), **JOB)[0].value


@pytest.mark.parametrize("given", [None, PointEstimate(np.nan, 1.0)])
def test_an_estimate_that_diverged_is_no_number(given):
    (result,) = evaluate(linear_system_log(40), constant(0.5), **JOB, estimator=lambda problem: [given])
    assert (result.trust, result.value) == ("unsupported", None)


@pytest.mark.parametrize("estimator", ["fqi", lambda problem: [], lambda problem: [1.0]])
def test_a_wrong_estimator_is_named(estimator):
    with pytest.raises(InputError, match="estimator"):
        evaluate(linear_system_log(40), constant(0.5), **JOB, estimator=estimator)
