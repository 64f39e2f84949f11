package launcher

import (
	"fmt"
	"strings"
	"testing"
)

// environment reads NAME=value words.
func environment(words string) func(string) string {
	values := map[string]string{}
	for word := range strings.FieldsSeq(words) {
		name, value, _ := strings.Cut(word, "=")
		values[name] = value
	}
	return func(name string) string { return values[name] }
}

// describe gives a job's launcher, rank, size, local rank and address, or the first error.
func describe(words string) string {
	j, err := Find(environment(words))
	if j == nil {
		return fmt.Sprint("no job: ", err)
	}
	host, port, err := j.address()
	if err != nil {
		return err.Error()
	}
	return fmt.Sprintf("%s %d/%d local %d at %s:%d", j.Launcher, j.Rank, j.Size, j.LocalRank, host, port)
}

func TestVariables(t *testing.T) {
	const (
		torchrun = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=29500 "
		openMPI  = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_NAMESPACE=job7 "
		mpich    = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 "
		srun     = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1 SLURM_JOB_ID=42 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu[07-08] "
	)
	for words, want := range map[string]string{
		"":                                      "no job: <nil>",
		"RANK=1":                                "no job: <nil>",
		"SLURM_PROCID=0 SLURM_NTASKS=8":         "no job: <nil>", // a batch script
		"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1": "no job: <nil>", // srun --pty bash

		torchrun:                        "torchrun 5/8 local 1 at head:29501",
		torchrun + srun:                 "torchrun 5/8 local 1 at head:29501",
		torchrun + "LOCAL_WORLD_SIZE=8": "torchrun 5/8 local 1 at 127.0.0.1:29501",
		torchrun + "FUSEGRAPH_RENDEZVOUS=other:7":     "torchrun 5/8 local 1 at other:7",
		openMPI + "OMPI_COMM_WORLD_LOCAL_SIZE=4":      "Open MPI 3/4 local 1 at 127.0.0.1:2",
		openMPI + srun + "MASTER_ADDR=head":           "Open MPI 3/4 local 1 at head:2",
		mpich + "MASTER_PORT=99":                      "MPICH 1/2 local 1 at 127.0.0.1:100",
		srun:                                          "Slurm 9/16 local 1 at gpu07:2",
		srun + "PMI_RANK=9 PMI_SIZE=16":               "Slurm 9/16 local 1 at gpu07:2",
		srun + "SLURM_STEP_NUM_NODES=1":               "Slurm 9/16 local 1 at 127.0.0.1:2",
		srun + "SLURM_STEP_NODELIST=r[1-2]n[09,11],x": "at r1n09:2",
		srun + "SLURM_STEP_NODELIST=a,b[1-2]":         "at a:2",

		openMPI:                        "give every rank FUSEGRAPH_RENDEZVOUS=HOST:PORT",
		mpich:                          "give every rank FUSEGRAPH_RENDEZVOUS=HOST:PORT",
		"WORLD_SIZE=2":                 `RANK is ""; want a number from 0 to 1`,
		"WORLD_SIZE=two":               `WORLD_SIZE is "two"`,
		torchrun + "RANK=8":            `RANK is "8"; want a number from 0 to 7`,
		torchrun + "LOCAL_RANK=-1":     `LOCAL_RANK is "-1"`,
		torchrun + "MASTER_PORT=65535": "want a port below 65535",
		torchrun + "FUSEGRAPH_RENDEZVOUS=no-port": "want rank 0's host and a free port",
	} {
		if got := describe(words); !strings.Contains(got, want) {
			t.Errorf("%s\ngot  %s\nwant %s", words, got, want)
		}
	}
	if describe(srun) == describe(srun+"SLURM_STEP_ID=1") {
		t.Error("two steps of a job share a port")
	}
}
