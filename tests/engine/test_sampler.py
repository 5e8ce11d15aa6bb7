from baton import SamplingParams


def test_each_position_and_choice_draws_with_its_own_noise(llm):
    # At this temperature the logits hardly matter, so the same noise would draw the same token.
    params = SamplingParams(max_tokens=40, temperature=1e6, seed=0, n=2, ignore_eos=True)
    first, second = (output.token_ids for output in llm.generate(["Once"], params)[0].outputs)
    assert len(set(first)) > 30 and len(set(first + second)) > 60
