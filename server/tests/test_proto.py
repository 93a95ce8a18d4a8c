from pathlib import Path

from grpc_tools import protoc

from shardline.proto import shard_pb2

PROTO = Path(__file__).parents[2] / "proto"


def test_the_generated_classes_are_current(tmp_path):
    assert protoc.main(["protoc", f"-I{PROTO}", f"--python_out={tmp_path}", "shard.proto"]) == 0

    def descriptor(path):
        return next(line for line in Path(path).read_text().splitlines() if "AddSerializedFile" in line)

    assert descriptor(tmp_path / "shard_pb2.py") == descriptor(shard_pb2.__file__), "run scripts/generate-proto"
