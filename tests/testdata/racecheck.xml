<?xml version="1.0" encoding="utf-8"?>
<ComputeSanitizerOutput>
  <record>
    <kind>Analysis</kind>
    <level>Error</level>
    <what>
      <text>Race condition</text>
      <source>
        <direction>Read</direction>
        <where>
          <func>nvjet_sm90_tss_64x32_64x16_1x4_h_bz_splitK_NTT</func>
          <pc>0xb20</pc>
        </where>
      </source>
      <destination>
        <direction>Write</direction>
        <where>
          <func>nvjet_sm90_tss_64x32_64x16_1x4_h_bz_splitK_NTT</func>
          <pc>0x3070</pc>
        </where>
        <count>384</count>
      </destination>
    </what>
  </record>
</ComputeSanitizerOutput>
