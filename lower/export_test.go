package lower

// Conditions gives the reason for each condition of fusion, by its name.
func Conditions() map[string]string {
	reasons := map[string]string{}
	for _, c := range conditions {
		reasons[c.name] = c.reason
	}
	return reasons
}
