"""A short chaos run."""

import chaos
import traffic


def test_answers_keep_their_bytes_while_the_shard_is_killed_and_other_clients_leave(tmp_path):
    with traffic.serving(tmp_path, *chaos.DRAFTS) as server:
        report = chaos.run(server, requests=120, kills=1, seed=0)
    assert report["faults"] == []
    assert report["answers unchanged"] == 96
    assert report["restarts"] == 2
    assert report["with"].keys() == {"image", "adapter", "grammar", "Responses", "Messages"}
