// Package launcher reads a process's place in a job from the variables that
// torchrun, mpirun and srun set, and hands rank 0's NCCL id to the other ranks.
package launcher

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"net"
	"strconv"
	"strings"
)

// Job is one process's place among those that a launcher started.
type Job struct {
	Launcher              string
	Rank, Size, LocalRank int

	// name tells the job from others that might use its address. It may be empty.
	name     string
	hosts    hosts
	hostList string
	getenv   func(string) string
}

// hosts is how many the launcher says that the job has.
type hosts int

const (
	unknown hosts = iota
	one
	several
)

// hostsOf compares a variable with its value on one host.
func hostsOf(value, onOne string) hosts {
	switch value {
	case "":
		return unknown
	case onOne:
		return one
	}
	return several
}

// convention is the names of one launcher's variables.
type convention struct {
	launcher                         string
	rank, size, localRank, localSize string
	name                             []string
}

// conventions has the inner launchers first: torchrun and mpirun are often started by srun.
var conventions = []convention{
	{"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", []string{"TORCHELASTIC_RUN_ID", "MASTER_PORT"}},
	{"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", []string{"PMIX_NAMESPACE"}},
	{mpich, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", nil},
	{slurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", []string{"SLURM_JOB_ID", "SLURM_STEP_ID"}},
}

const mpich, slurm = "MPICH", "Slurm"

// applies reports whether the launcher started the process.
func (c convention) applies(getenv func(string) string) bool {
	switch c.launcher {
	case slurm: // a batch script has no step, and one task is a shell or a plain program
		return getenv(c.size) != "" && getenv(c.size) != "1"
	case mpich: // srun --mpi=pmi2 sets the rank and size too
		return getenv(c.size) != "" && (getenv(c.localRank) != "" || getenv("SLURM_STEP_NUM_TASKS") == "")
	}
	return getenv(c.size) != ""
}

// Find returns the job, or nil if no launcher started the process.
func Find(getenv func(string) string) (*Job, error) {
	for _, c := range conventions {
		if c.applies(getenv) {
			return c.read(getenv)
		}
	}
	return nil, nil
}

func (c convention) read(getenv func(string) string) (*Job, error) {
	const maxSize = 1 << 20
	j := &Job{Launcher: c.launcher, getenv: getenv}
	var err error
	number := func(name string, least, most int) int {
		n, bad := strconv.Atoi(getenv(name))
		if err == nil && (bad != nil || n < least || n > most) {
			err = fmt.Errorf("%s is set, as by %s, but %s is %q; want a number from %d to %d", c.size, c.launcher, name, getenv(name), least, most)
		}
		return n
	}
	j.Size = number(c.size, 1, maxSize)
	j.Rank, j.LocalRank = number(c.rank, 0, j.Size-1), number(c.localRank, 0, j.Size-1)
	if err != nil {
		return nil, err
	}
	j.hosts = hostsOf(getenv(c.localSize), getenv(c.size))
	if c.launcher == slurm {
		j.hosts, j.hostList = hostsOf(getenv("SLURM_STEP_NUM_NODES"), "1"), getenv("SLURM_STEP_NODELIST")
	}
	for _, name := range c.name {
		j.name += getenv(name) + "\n"
	}
	return j, nil
}

// identity tells the job from others of its user, which may have its secret and its address.
func (j *Job) identity() string {
	if j.Launcher == mpich && j.hosts == one { // it gives a job no name
		return fmt.Sprint(starter("PMI_RANK"), "\n", j.Size)
	}
	return fmt.Sprint(j.name, j.Size)
}

// addressVariable names the host and port on which rank 0 listens, whatever the launcher.
const addressVariable = "FUSEGRAPH_RENDEZVOUS"

const loopback = "127.0.0.1"

// address is where rank 0 listens.
func (j *Job) address() (host string, port int, err error) {
	if given := j.getenv(addressVariable); given != "" {
		host, digits, _ := net.SplitHostPort(given)
		if port, ok := parsePort(digits); ok && host != "" {
			return host, port, nil
		}
		return "", 0, fmt.Errorf("%s is %q; want rank 0's host and a free port, as in node1:29600", addressVariable, given)
	}
	if host = cmp.Or(j.getenv("MASTER_ADDR"), firstHost(j.hostList)); j.hosts == one {
		host = loopback
	}
	// Ports from 20000 to 29999 lie below those that Linux gives to outgoing connections.
	port = 20000 + int(crc32.ChecksumIEEE([]byte(j.name))%10000)
	if given := j.getenv("MASTER_PORT"); given != "" {
		taken, ok := parsePort(given)
		if port = taken + 1; !ok || port > maxPort { // torchrun's own store listens on MASTER_PORT
			return "", 0, fmt.Errorf("MASTER_PORT is %q; want a port below %d, since rank 0 listens on the next one", given, maxPort)
		}
	} else if strings.TrimSpace(j.name) == "" {
		host = "" // two such jobs on one host would get one port
	}
	if host == "" {
		return "", 0, fmt.Errorf("%s does not say where rank 0 can be reached: give every rank %s=HOST:PORT, with rank 0's host and a free port", j.Launcher, addressVariable)
	}
	return host, port, nil
}

const maxPort = 65535

func parsePort(digits string) (int, bool) {
	port, err := strconv.Atoi(digits)
	return port, err == nil && port > 0 && port <= maxPort
}

// firstHost is the first of a Slurm host list, such as rack[1-2]n[07,09-12],login.
func firstHost(list string) string {
	host := ""
	for {
		at := strings.IndexAny(list, "[,")
		if at < 0 {
			return host + list
		}
		if host += list[:at]; list[at] == ',' {
			return host
		}
		ranges, rest, _ := strings.Cut(list[at+1:], "]")
		host, list = host+ranges[:strings.IndexAny(ranges+",", ",-")], rest
	}
}
