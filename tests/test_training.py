"""The training example learns, and patching does not change its course."""

from numpy.testing import assert_allclose

from scripts import train_digits


def test_a_patched_cnn_learns_along_the_same_loss_curve():
    plain = train_digits.train(patched=False, steps=150)
    patched = train_digits.train(patched=True, steps=150)
    # Rounding differences grow with every step, so the start is held to a tighter bound.
    assert_allclose(patched.losses[:10], plain.losses[:10], atol=1e-3)
    assert_allclose(patched.losses, plain.losses, atol=train_digits.LOSS_TOLERANCE)
    assert patched.losses[-10:].mean() < patched.losses[0] / 4
    assert patched.accuracy > 0.85
