"""The protobuf messages of Unity ML-Agents, communication version 1.5.0.

They are built from a table when first used, so no generated code ties Canter to a protobuf version.
Only fields that Canter reads or writes are listed. Three spellings differ from Unity's and are the same
on the wire: enums are int32, maps are lists of entries, and packed floats and booleans are bytes, which
NumPy reads whole.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any, Protocol

from canter.errors import require

_MESSAGES = {
    "UnityMessage": "1 header Header; 2 unity_output Output; 3 unity_input Input",
    "Header": "1 status int32; 2 message string",
    "Output": "1 rl_output RLOutput; 2 rl_initialization_output InitializationOutput",
    "Input": "1 rl_input RLInput; 2 rl_initialization_input InitializationInput",
    "InitializationOutput": "2 communication_version string; 5 brain_parameters BrainParameters[]; "
    "7 package_version string",
    "InitializationInput": "1 seed int32; 2 communication_version string; 3 package_version string; "
    "4 capabilities Capabilities; 5 num_areas int32",
    "Capabilities": "1 base bool; 2 concatenated_pngs bool; 3 channel_mapping bool; 4 hybrid_actions bool; "
    "6 variable_length bool; 7 groups bool",
    "RLOutput": "2 agent_infos AgentInfosEntry[]; 3 side_channel bytes",
    "AgentInfosEntry": "1 key string; 2 value AgentInfos",
    "AgentInfos": "1 value AgentInfo[]",
    "RLInput": "1 agent_actions AgentActionsEntry[]; 4 command int32; 5 side_channel bytes",
    "AgentActionsEntry": "1 key string; 2 value AgentActions",
    "AgentActions": "1 value AgentAction[]",
    "AgentInfo": "7 reward float; 8 done bool; 9 max_step_reached bool; 10 id int32; 11 action_mask bytes; "
    "13 observations Observation[]; 14 group_id int32; 15 group_reward float",
    "Observation": "1 shape int32[]; 2 compression_type int32; 3 compressed_data bytes; 4 float_data FloatData; "
    "5 channel_mapping int32[]; 6 dimension_properties int32[]; 8 name string",
    "FloatData": "1 data bytes",
    "AgentAction": "1 legacy bytes; 6 continuous bytes; 7 discrete int32[]",
    "BrainParameters": "3 legacy_sizes int32[]; 6 legacy_is_continuous int32; 7 brain_name string; "
    "9 action_spec ActionSpec",
    "ActionSpec": "1 num_continuous_actions int32; 3 discrete_branch_sizes int32[]",
    "DemonstrationMeta": "1 api_version int32; 2 demonstration_name string; 3 number_steps int32; "
    "4 number_episodes int32; 5 mean_reward float",
    "AgentInfoActionPair": "1 agent_info AgentInfo; 2 action_info AgentAction",
}


class Message(Protocol):
    """One of the messages above. Its class, and so its fields, exist only at run time."""

    def __getattr__(self, field: str) -> Any: ...


@cache
def messages() -> SimpleNamespace:
    """The message classes, as attributes."""
    descriptors, pools, factory = (
        require(f"google.protobuf.{name}", "unity") for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    kinds = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="canter_unity.proto", package="canter", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, written in map(str.split, fields.split(";")):
            kind = written.removesuffix("[]")
            label = kinds.LABEL_OPTIONAL if kind == written else kinds.LABEL_REPEATED
            field = message.field.add(name=name, number=int(number), label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".canter.{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = pools.DescriptorPool()
    pool.Add(file)
    return SimpleNamespace(
        **{name: factory.GetMessageClass(pool.FindMessageTypeByName(f"canter.{name}")) for name in _MESSAGES}
    )


def parse(name: str, data: bytes) -> Message:
    """Raises a ValueError if the bytes are no such message."""
    kind = getattr(messages(), name)
    try:
        return kind.FromString(data)
    except (require("google.protobuf.message", "unity").DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"the bytes are not a valid {name} message") from error
