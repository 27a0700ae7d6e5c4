import pytest

from slimerl.types.sample import Sample, Status


class Characters:
    """A tokenizer whose ids are code points, so that any text survives it."""

    def decode(self, tokens):
        return "".join(map(chr, tokens))


@pytest.fixture
def characters():
    return Characters()


@pytest.fixture
def make_sample():
    def make(*turns, prompt="2+2?", **fields):
        """The turns are the model's and a tool's, alternately."""
        sample = Sample(prompt=prompt, tokens=list(map(ord, prompt)), status=Status.COMPLETED, **fields)
        for position, text in enumerate(turns):
            sample.append_response_tokens(tokens=list(map(ord, text)), text=text, trainable=position % 2 == 0)
        return sample

    return make
