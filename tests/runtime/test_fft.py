"""Fourier transforms of every kind of length: powers of two, mixed radices, small primes, and Bluestein's."""

import pytest
import torch

from runtime.checks import check, laid_out, seeded

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("points", [1, 2, 19, 64, 360, 127, 131, 2 * 509, 44100])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_one_dimension(name, points):
    x = seeded(2, points)
    x = x if name == "rfft" else torch.complex(x, seeded(2, points, seed=1))
    check(getattr(torch.fft, name), x, n=points, kind="fft")


@pytest.mark.parametrize("layout", ["permuted", "gapped"])
@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_several_dimensions(layout, norm):
    x = laid_out(seeded(2, 6, 3, 13), layout)
    spectrum = check(torch.fft.rfftn, x, dim=(3, 1), norm=norm, kind="fft").cpu()
    check(torch.fft.irfftn, spectrum, s=(13, 7), dim=(3, 1), norm=norm, kind="fft")


def test_spectrogram_and_back():
    def round_trip(sound, window):
        spectrum = torch.stft(sound, 400, 160, window=window, return_complex=True)
        return spectrum.abs(), torch.istft(spectrum, 400, 160, window=window)

    check(round_trip, seeded(2, 1600), torch.hann_window(400), kind="fft")
