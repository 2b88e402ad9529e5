from shardrun.devices import CPU, sample
from tests.services.nvml import gpu_uuid, mig_uuid, set_gpus


def test_a_sample_follows_the_gpu_and_leaves_out_what_it_cannot_know(job, fake_gpus):
    machine = fake_gpus("gpu util=41 used=100 reserved=500 power=230 limit=250 temp=83 throttle=0x65")
    worker = job(machine)
    worker.choose()
    assert worker.call("sample") == [
        {
            "utilisation": 41,
            "memory_used": 100 << 20,
            "power": 230,
            "power_limit": 250,
            "temperature": 83,
            "throttling": ["power cap", "temperature"],
        }
    ]
    set_gpus(machine, "gpu used=NA power=NA limit=NA temp=NA throttle=1")
    assert worker.call("sample") == [{"utilisation": 0, "throttling": []}]
    set_gpus(machine, "gpu lost=1")
    assert worker.call("sample") == [{}]


def test_a_mig_instance_has_its_own_memory_and_its_gpus_power(job, fake_gpus):
    worker = job(fake_gpus("gpu mig=1 used=9000 power=120 instances=3 3.used=700"))
    worker.choose()
    assert worker.call("sample") == [
        {"memory_used": 700 << 20, "power": 120, "power_limit": 300, "temperature": 35, "throttling": []}
    ]


def test_the_cpu_has_no_figures():
    assert not CPU.is_gpu
    assert sample(CPU) == {}


def test_a_survey_lists_hidden_and_broken_gpus_too(job, fake_gpus):
    machine = fake_gpus("gpu cc=70 total=NA", "gpu lost=1", "gpu mig=1 instances=1")
    found = job(machine, "", FAKE_NVML_DRIVER="550.54.15", FAKE_NVML_CUDA="12040").call("survey")
    assert (found["driver"], found["cuda"], found["problem"]) == ("550.54.15", [12, 4], None)
    old, lost, partitioned = found["gpus"]
    assert (old["pin"], old["capability"], old["memory"], old["problem"]) == (gpu_uuid(0), [7, 0], None, None)
    assert "lost" in lost["problem"]
    assert [each["pin"] for each in partitioned["members"]] == [mig_uuid(2, 1)]
