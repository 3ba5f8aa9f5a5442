"""Text for Hypothesis that is made of the pieces of PBS's notations, and so is nearly valid."""

from hypothesis import strategies as st

_PIECES = "1 2 10 - : , % [ ] + = @ . ; | ^ after ok on before array ppn mem gb tasks x set queue"
NEAR_MISSES = st.lists(st.sampled_from([*_PIECES.split(), " ", '"', "\u0663"])).map("".join)
