locale: zh_CN
currency: CNY
price_factor: 5
tax_rates: [13, 9]
colon: "："
fonts: [Noto Sans CJK SC, Noto Serif CJK SC]
money_formats: ["¥{}", "￥{}", "{}元", "RMB {}"]
date_formats: [y年MM月dd日, y年M月d日, y-MM-dd, y/MM/dd]
invoice_numbers: ["0#######", "2431200000##########", "FP{year}#####"]
order_numbers: ["CG{year}####", "PO-######", "DD########"]
tax_ids: ["91310115MA1K######", "91440300MA5F######"]
accounts: ["1001 #### #### #### ###", "31##############"]
phones: ["021-5#######", "0755-8#######"]
banks: [开户银行：华浦银行科技园支行, 开户行：南岭商业银行新城支行]
registrations: ["开票人：王丽　复核：陈刚", "开票人：李敏　收款人：赵强"]
names: [上海澄岚, 深圳市启禾, 杭州云栖岭, 北京瑞衡达, 苏州锦澜, 广州海岳丰, 成都青屿, 南京博砚]
vendors: ["{}办公设备有限公司", "{}信息技术有限公司", "{}商贸有限责任公司"]
customers: ["{}机械制造有限公司", "{}物流股份有限公司", "{}食品有限公司", "{}建筑设计有限公司"]
streets: ["科苑路1##号3号楼", "建设大道2##号8层", "文华街6#号"]
towns: [上海市浦东新区, 深圳市南山区, 杭州市滨江区, 成都市高新区]
address_lines: ["{town}{street}"]
units: {piece: 件, box: 箱, hour: 小时, length: 米}
goods:
  paper: A4复印纸 80克
  toner: "黑色硒鼓 TK-5##"
  cable: 六类网线
  monitor: "27英寸显示器 V###"
  chair: "人体工学办公椅 E##（网布靠背，可调节腰托及扶手，配静音万向轮，含送货上门及组装）"
  lamp: "LED台灯 L###"
  folders: 档案盒
  fitting: 现场安装费
  support: 办公电脑定期维护保养服务（含系统安全更新、数据备份检查及远程技术支持，按工时结算）
  training: 操作培训费
  book: 图书《办公安全手册》
labels:
  title: [发票, 销售发票, 商业发票]
  number: [发票号码, 发票编号, 发票号]
  date: [开票日期, 发票日期, 日期]
  due: [付款截止日期, 到期日, 付款期限]
  order: [采购订单号, 订单编号, 订单号]
  customer_number: [客户编号, 客户代码]
  delivery: [发货日期, 交货日期]
  vendor: [销售方, 销货单位, 卖方, 销售方名称]
  customer: [购买方, 购货单位, 客户名称, 购买方名称]
  ship_to: [收货地址, 送货地址]
  tax_id: [纳税人识别号, 统一社会信用代码, 税号]
  customer_tax_id: [购买方纳税人识别号, 购方税号]
  phone: [电话, 联系电话]
  account: [账号, 银行账号]
  position: [序号]
  article: [商品编码, 货号]
  description: [项目名称, 货物或应税劳务、服务名称, 品名]
  quantity: [数量]
  unit: [单位]
  unit_price: [单价, 不含税单价]
  tax_rate: [税率]
  amount: [金额, 不含税金额]
  subtotal: [合计金额, 不含税合计, 小计, 金额合计]
  tax: ["税额（{rate}%）", "增值税 {rate}%"]
  tax_total: [合计税额, 税额合计]
  total: [价税合计, 价税合计（小写）, 含税总额]
  total_in_words: [价税合计（大写）, 人民币（大写）]
  prepaid: [已预付, 减：预付款]
  balance: [应付余额, 尚需支付]
  carried: [结转金额, 累计结转]
  page: ["第{page}页 共{pages}页"]
  subject: ["发票号码：{number}　开票日期：{date}"]
  opening: [尊敬的客户：现将本次所供货物及服务明细列示如下，请核对。]
  order_sentence: ["本发票对应贵司采购订单{order}。", "备注：订单号{order}"]
  due_sentence: ["请于{due}前付款。", "请贵司在{due}之前将款项汇至我司账户。"]
  terms_sentence: ["付款条件：开票后{days}天内付清。", "账期：{days}天"]
  closing: [顺祝商祺, 感谢惠顾！]
