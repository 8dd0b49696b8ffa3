from hypothesis import given
from hypothesis import strategies as st

from keyturn.protocol.frames import Kind, frame, frames_in

frames = st.tuples(st.sampled_from(Kind), st.integers(0, 1 << 40), st.binary(max_size=30))


@given(st.lists(frames, min_size=1, max_size=5), st.integers(1, 60))
def test_frames_come_whole_or_not_at_all_however_they_are_cut(sent, size):
    def received(data):
        return list(frames_in(data[at : at + size] for at in range(0, len(data), size)))

    data = b"".join(frame(*each) for each in sent)
    assert received(data) == sent and received(data[:-1]) == sent[:-1]
