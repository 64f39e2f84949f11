package launcher

import (
	"bytes"
	"fmt"
	"os"
)

// starter identifies the launcher's process on this host: the nearest ancestor that does not
// have a rank's variable itself, as a wrapper script does. It is "" if there is none to be seen.
func starter(rankVariable string) string {
	for pid := fmt.Sprint(os.Getppid()); ; {
		// An ancestor that cannot be read may be a wrapper too, such as a container's set-uid one.
		if environment, err := os.ReadFile("/proc/" + pid + "/environ"); err == nil && !bytes.Contains(append([]byte{0}, environment...), []byte("\x00"+rankVariable+"=")) {
			return pid
		}
		stat, _ := os.ReadFile("/proc/" + pid + "/stat") // pid (name) state parent ...
		fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
		if len(fields) < 2 {
			return ""
		}
		pid = string(fields[1])
	}
}
